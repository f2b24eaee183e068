"""A JSON list of blocks, as dots.ocr writes it.

The list is often cut off, or has a wrong escape or comma. So its keys are found one by one, and not by a JSON parser.
"""

import json
import re

from triptych.documents.dialects.grammars.boxes import WHOLE_PAGE, read_box
from triptych.documents.dialects.grammars.labelled import read_labelled
from triptych.documents.dialects.grammars.markdown import read_markdown
from triptych.text.page import Block, Label

_LABELS: dict[str, Label] = {
    "Caption": "caption", "Footnote": "footnote", "Formula": "formula", "List-item": "list_item", "Picture": "picture",
    "Page-footer": "footer", "Page-header": "header", "Section-header": "heading", "Table": "table", "Title": "title",
}  # fmt: skip
# A string ends at a quote that the object's end or its next key follows. Any other quote is taken to be text.
_STRING_END = r'"\s*(?:\}|,?\s*"(?:bbox|category|text)"|(?:,\s*"?\w*)?\Z)'
_FIELD = re.compile(
    rf'"(?P<key>bbox|category|text)"\s*:\s*(?:\[(?P<numbers>[^\]"]*)|"(?P<string>(?:\\.|(?!{_STRING_END})[^\\])*))',
    re.DOTALL,
)


def read_json_list(output: str, size: tuple[int, int]) -> list[Block]:
    """`size` is that of the image which the model saw. Its boxes are in that image's pixels."""
    entries: list[dict[str, str]] = []
    end = 0
    for field in _FIELD.finditer(output):
        if not entries or "{" in output[end : field.start()] or field["key"] in entries[-1]:
            entries.append({})
        entries[-1][field["key"]] = field["numbers"] or _unescape(field["string"] or "")
        end = field.end()
    if not entries:
        is_empty_list = re.fullmatch(r'[\s\[\]{}]*(?:"\w*"?:?\s*)?', output)
        return [] if is_empty_list else read_markdown(output, WHOLE_PAGE)
    blocks = []
    for entry in entries:
        label = _LABELS.get(entry.get("category", ""), "text")
        blocks += read_labelled(label, read_box(entry.get("bbox", ""), *size), entry.get("text", ""))
    return blocks


def _unescape(string: str) -> str:
    """A backslash that begins no escape of JSON's stays, since it is most likely LaTeX's."""
    escapes = r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/nrt]'
    text = re.sub(escapes, lambda escape: json.loads(f'"{escape[0]}"'), string)
    # Half of a surrogate pair cannot be written as UTF-8.
    return text.encode(errors="replace").decode()
