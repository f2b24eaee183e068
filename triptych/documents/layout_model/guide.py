"""Corrects the plan of a page that has a text layer, by the regions that the layout model finds on it.

The words stay the layer's. The regions give the reading order, the labels of plain text, and the tables and formulas
that the layer's own rules took for text. The parser reads those, and its reading is kept only if it has the same words.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from triptych.documents.dialects.grammars.inline import cell_from_markdown
from triptych.documents.layer.geometry import Rect, union, unrotate
from triptych.documents.layout_model.regions import Detection, Region, select_for_paddle
from triptych.documents.types import PagePlan
from triptych.text.page import Block, Cell
from triptych.types import Crop, CropKind

# The layer's own layout is usually right, so only a likely detection overrules it.
_MIN_SCORE = 0.5
# The model sees every page as a square, in which a long strip's lines merge.
_MAX_ASPECT = 2.3
_MIN_SHARE_INSIDE = 0.6
_HEADING_MARKS = {"title": "#", "heading": "##"}
_LABELS_FOR_TEXT = (*_HEADING_MARKS, "caption", "footnote", "reference", "header", "footer")
# What the layer may have made of a table or a formula that it did not recognise.
_PLAIN_LABELS = ("text", "heading", "list_item")
# As a share of the page's sides.
_CROP_MARGIN = 0.004


def can_be_guided(plan: PagePlan) -> bool:
    if plan.is_scan or not plan.page_info:
        return False
    short, long = sorted((plan.page_info.width, plan.page_info.height))
    return long <= _MAX_ASPECT * short


def guided(plan: PagePlan, detections: Sequence[Detection], size: tuple[int, int]) -> PagePlan:
    """`detections` are on the page after its `rotation`, when it has this `size`."""
    assert plan.page_info
    sure = select_for_paddle([each for each in detections if each.score >= _MIN_SCORE], size)
    regions = [replace(region, box=unrotate(region.box, plan.page_info.rotation)) for region in sure]
    homes = [_home(block, regions) for block in plan.blocks]
    blocks: list[Block] = []
    crops: dict[int, Crop] = {}
    fallbacks: dict[int, tuple[Block, ...]] = {}
    for home, group in groupby(_in_order(plan.blocks, homes), homes.__getitem__):
        positions = list(group)
        members = tuple(plan.blocks[position] for position in positions)
        label = regions[home].label if home is not None else None
        is_plain = all(block.label in _PLAIN_LABELS for block in members) and not plan.crops.keys() & set(positions)
        if is_plain and label in ("table", "formula"):
            box = union(Rect(*block.box) for block in members)
            crop_box = box.padded(_CROP_MARGIN, _CROP_MARGIN).clipped(Rect(0, 0, 1, 1))
            kind: CropKind = "formula" if label == "formula" else "text"
            crops[len(blocks)] = Crop(crop_box, kind, plan.page_info.scale, plan.page_info.rotation)
            fallbacks[len(blocks)] = members
            blocks.append(_as_table(members, box) if label == "table" else _as_formula(members, box))
            continue
        for position, block in zip(positions, members, strict=True):
            if position in plan.crops:
                crops[len(blocks)] = plan.crops[position]
            if block.label == "text" and not block.continues and label and label in _LABELS_FOR_TEXT:
                block = replace(block, label=label, mark=_HEADING_MARKS.get(label, ""))
            blocks.append(block)
    return replace(plan, blocks=tuple(blocks), crops=crops, fallbacks=fallbacks)


def _home(block: Block, regions: Sequence[Region]) -> int | None:
    """The index of the region that holds most of the block."""
    shares = [Rect(*block.box).share_inside(Rect(*region.box)) for region in regions]
    return shares.index(max(shares)) if max(shares, default=0) >= _MIN_SHARE_INSIDE else None


def _in_order(blocks: Sequence[Block], homes: list[int | None]) -> list[int]:
    """A block that is in no region, or that goes on with a sentence, stays after the one before it."""
    ranks = []
    rank = -1
    for block, home in zip(blocks, homes, strict=True):
        if home is not None and not block.continues:
            rank = home
        ranks.append(rank)
    return sorted(range(len(blocks)), key=ranks.__getitem__)


def _as_table(blocks: Sequence[Block], box: Rect) -> Block:
    return Block("table", box, cells=(Cell(_plain_text(blocks), 0, 0),), source="text_layer")


def _as_formula(blocks: Sequence[Block], box: Rect) -> Block:
    return Block("formula", box, _plain_text(blocks).replace("$", ""), source="text_layer")


def _plain_text(blocks: Sequence[Block]) -> str:
    """A list item's marker may be a table's first cell, or a minus sign."""
    texts = [f"{block.mark} {block.text}" if block.label == "list_item" else block.text for block in blocks]
    return cell_from_markdown(" ".join(texts))
