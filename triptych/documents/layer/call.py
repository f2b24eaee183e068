"""The call that has a PDFium process read a page's text layer. Only that process imports the rest of this package."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from triptych.documents.types import PagePlan

if TYPE_CHECKING:
    from triptych.media.pages.pdfium import Pdf

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadTextLayer:
    index: int
    dpi: int

    def run(self, pdf: "Pdf") -> PagePlan:
        from triptych.documents.layer.page import plan_page

        try:
            return plan_page(pdf, self.index, self.dpi)
        except Exception:
            # The page is then read as a scan. If it cannot be rendered either, that step reports why.
            logger.exception("A page's text layer could not be laid out")
            return PagePlan(is_scan=True)
