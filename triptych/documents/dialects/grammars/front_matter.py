"""Markdown after YAML front matter, as olmOCR writes it."""

import re

from triptych.documents.dialects.grammars.boxes import WHOLE_PAGE
from triptych.documents.dialects.grammars.markdown import read_markdown
from triptych.text.page import Block

_KEYS = ("primary_language", "is_rotation_valid", "rotation_correction", "is_table", "is_diagram")
# Only lines with those keys count, so the page's text is kept if the closing rule is missing.
_FRONT_MATTER = re.compile(rf"\A\s*---\n((?:(?:{'|'.join(_KEYS)}):.*(?:\n|\Z))*)(?:---)?")


def read_after_front_matter(output: str) -> list[Block]:
    return read_markdown(_FRONT_MATTER.sub("", output), WHOLE_PAGE)


def rotation_correction(output: str) -> int | None:
    """The quarter turns anticlockwise that the model asks for. It is None if the front matter is malformed."""
    match = _FRONT_MATTER.match(output)
    fields = dict(re.findall(r"(\w+): *(\S*)", match[1])) if match else {}
    if fields.keys() != set(_KEYS) or fields["rotation_correction"] not in ("0", "90", "180", "270"):
        return None
    return 0 if fields["is_rotation_valid"].lower() == "true" else int(fields["rotation_correction"]) // 90
