"""Office and web files as pages of blocks. They need no model. Only a child process imports docling."""

from triptych.documents.office.formats import LEGACY_SUFFIXES, SUFFIXES, is_office, name_of
from triptych.documents.office.source import count_pages, read_page

__all__ = ["LEGACY_SUFFIXES", "SUFFIXES", "count_pages", "is_office", "name_of", "read_page"]
