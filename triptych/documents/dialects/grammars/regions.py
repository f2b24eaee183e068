"""A page that is read region by region, as by PaddleOCR-VL, GLM-OCR and MinerU."""

import re
from collections.abc import Sequence
from dataclasses import replace

from triptych.documents.dialects.grammars.labelled import read_labelled
from triptych.documents.layer.geometry import Rect, union
from triptych.documents.layout_model.regions import Region
from triptych.text.page import Block

# MinerU writes this for a region that has nothing to read.
_NO_TEXT = "[Non-Text]"


def read_regions(regions: Sequence[Region], outputs: Sequence[str]) -> list[Block]:
    """`outputs` has what the model wrote for each region."""
    blocks: list[Block] = []
    numbers: list[Block] = []
    for region, output in zip(regions, outputs, strict=True):
        found = read_labelled(region.label, region.box, "" if output.strip() == _NO_TEXT else output)
        if found and blocks and found[0].label == blocks[-1].label == "text":
            is_split_word = re.search(r"[a-z]-\Z", blocks[-1].text) and found[0].text[0].islower()
            found[0] = replace(found[0], continues=region.continues or bool(is_split_word))
        if region.name == "formula_number":
            numbers += found
        blocks += found
    for number in numbers:
        _attach_number(blocks, number)
    return blocks


def _attach_number(blocks: list[Block], number: Block) -> None:
    """A number becomes the mark of the formula beside it. If there is none, it stays a block."""
    mark = re.fullmatch(r"\$?[(\uff08]?([\w.-]{1,12})[)\uff09]?\$?", number.text)
    position = blocks.index(number)
    for neighbour in (position - 1, position + 1):
        if not mark or not 0 <= neighbour < len(blocks):
            continue
        formula = blocks[neighbour]
        is_beside = Rect(*formula.box).y_overlap(Rect(*number.box)) > 0
        if formula.label == "formula" and is_beside and not formula.mark and r"\tag" not in formula.text:
            # The box then covers the number too.
            box = union([Rect(*formula.box), Rect(*number.box)])
            blocks[neighbour] = replace(formula, mark=mark[1], box=box)
            del blocks[position]
            return
