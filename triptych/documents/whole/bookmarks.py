"""The call that has a PDFium process read the bookmarks that lead to a page."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from triptych.text.page import Bookmark

if TYPE_CHECKING:
    from triptych.media.pages.pdfium import Pdf

_MAX_BOOKMARKS = 20_000
# Each open document's bookmarks, by page.
_READ: "WeakKeyDictionary[Pdf, dict[int, list[Bookmark]]]" = WeakKeyDictionary()


@dataclass(frozen=True)
class ReadBookmarks:
    index: int

    def run(self, pdf: "Pdf") -> tuple[Bookmark, ...]:
        if pdf not in _READ:
            with pdf.page(self.index) as page:
                _READ[pdf] = _by_page(page.pdf)
        return tuple(_READ[pdf].get(self.index, ()))


def _by_page(document: Any) -> dict[int, list[Bookmark]]:
    found = defaultdict(list)
    for entry in islice(document.get_toc(), _MAX_BOOKMARKS):
        destination = entry.get_dest()
        if not destination:
            continue
        try:
            found[destination.get_index()].append(Bookmark(entry.get_title(), entry.level + 1))
        except UnicodeDecodeError:
            continue  # A damaged title names no heading.
    return found
