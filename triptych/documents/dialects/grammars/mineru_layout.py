"""The regions that MinerU's first pass finds on a page."""

import re

from triptych.documents.dialects.grammars.boxes import read_box
from triptych.documents.layer.geometry import Rect
from triptych.documents.layout_model.regions import Region, iou
from triptych.text.page import Label

_REGION = re.compile(
    r"<\|box_start\|>(?P<box>[\d\s]+)<\|box_end\|><\|ref_start\|>(?P<name>\w+)<\|ref_end\|>"
    r"(?:<\|rotate_(?P<direction>up|right|down|left)\|>)?(?P<tail>.*?)(?=<\|box_start\|>|\Z)",
    re.DOTALL,
)
# In quarter turns anticlockwise.
_ROTATIONS = {"right": 1, "down": 2, "left": 3}
_LABELS: dict[str, Label] = {
    "title": "heading", "doc_title": "title", "paragraph_title": "heading", "table": "table", "equation": "formula",
    "code": "code", "ref_text": "reference", "list_item": "list_item", "header": "header", "footer": "footer",
    "page_number": "footer", "image": "picture", "chart": "picture", "unknown": "picture",
    **dict.fromkeys(("caption", "table_caption", "image_caption", "code_caption"), "caption"),
    **dict.fromkeys(("footnote", "table_footnote", "image_footnote", "page_footnote"), "footnote"),
}  # fmt: skip
# These only group other regions, or lie inside a line of text.
_NOT_READ = ("list", "equation_block", "image_block", "inline_formula")
# For each type of region, those inside which it is not read by itself.
_PART_OF = {"text": ("table",), "equation": ("table",), "image_caption": ("image", "chart", "image_block")}


def read_layout(output: str) -> list[Region]:
    found: list[Region] = []
    for match in _REGION.finditer(output):
        numbers = [int(number[:9]) for number in match["box"].split()]
        if len(numbers) != 4 or numbers[0] == numbers[2] or numbers[1] == numbers[3] or max(numbers) > 1000:
            continue
        name = match["name"].lower()
        rotation = _ROTATIONS.get(match["direction"], 0)
        continues = "txt_contd_tgt" in match["tail"]
        region = Region(name, _LABELS.get(name, "text"), read_box(match["box"]), rotation, continues)
        same_kind = [other for other in found if (other.name, other.rotation) == (name, rotation)]
        if all(iou(Rect(*other.box), Rect(*region.box)) <= 0.9 for other in same_kind):
            found.append(region)
    return [region for region in found if region.name not in _NOT_READ and not _is_part(region, found)]


def _is_part(region: Region, regions: list[Region]) -> bool:
    containers = [other for other in regions if other.name in _PART_OF.get(region.name, ())]
    return any(Rect(*region.box).share_inside(Rect(*other.box)) >= 0.9 for other in containers)
