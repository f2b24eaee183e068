"""A searchable PDF: the original pages, with what the model read on them as invisible text."""

from triptych.documents.searchable.export import searchable_pdf
from triptych.documents.searchable.text import ScannedText, scanned_text

__all__ = ["ScannedText", "scanned_text", "searchable_pdf"]
