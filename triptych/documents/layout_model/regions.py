"""From the layout model's detections to the regions that are read, by the rules of each parser's vendor."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from triptych.documents.layer.geometry import Rect
from triptych.text.page import Label
from triptych.types import Box

# The model's classes, in order, with our label for each. The checkpoint's own list has one name for some pairs.
CLASSES: dict[str, Label] = {
    "abstract": "text", "algorithm": "text", "aside_text": "text", "chart": "picture", "content": "text",
    "display_formula": "formula", "doc_title": "title", "figure_title": "caption", "footer": "footer",
    "footer_image": "picture", "footnote": "footnote", "formula_number": "text", "header": "header",
    "header_image": "picture", "image": "picture", "inline_formula": "formula", "number": "footer",
    "paragraph_title": "heading", "reference": "reference", "reference_content": "reference", "seal": "picture",
    "table": "table", "text": "text", "vertical_text": "text", "vision_footnote": "footnote",
}  # fmt: skip
_PICTURES = {"image", "seal", "chart"}
_MIN_SIDE_PIXELS = 6


@dataclass(frozen=True)
class Detection:
    """`name` is one of `CLASSES`, and `rect` is in the page's pixels."""

    name: str
    score: float
    rect: Rect


@dataclass(frozen=True)
class Region:
    """`name` is its class in the model that found it. `rotation` sets it upright, in quarter turns anticlockwise."""

    name: str
    label: Label
    box: Box
    rotation: int = 0
    # It goes on with the paragraph before.
    continues: bool = False


def select_for_paddle(detections: Sequence[Detection], size: tuple[int, int]) -> list[Region]:
    """The detections are in reading order, and so are the regions."""
    rounded = [replace(each, rect=Rect(*map(round, each.rect))) for each in detections]
    containers = ("chart", "display_formula", "doc_title", "inline_formula", "paragraph_title")
    outermost = _without_contained(_distinct(rounded, size), containers, always_kept=(), min_share=0.9)
    kept = _without_overlaps(_on_page(outermost, size))
    return [Region(each.name, CLASSES[each.name], _as_box(each.rect, size)) for each in kept]


def select_for_glm(detections: Sequence[Detection], size: tuple[int, int]) -> list[Region]:
    containers = CLASSES.keys() - {"reference"}
    outermost = _without_contained(_distinct(detections, size), containers, always_kept=_PICTURES, min_share=0.8)
    regions = []
    for each in _on_page(outermost, size):
        # The vendor rounds a box down to thousandths of the page, and then to pixels.
        pixels = [int(int(value / side * 1000) * side / 1000) for value, side in zip(each.rect, size * 2, strict=True)]
        label = "text" if each.name == "seal" else CLASSES[each.name]
        if Rect(*pixels).area:
            regions.append(Region(each.name, label, _as_box(Rect(*pixels), size)))
    return regions


def iou(first: Rect, second: Rect) -> float:
    shared = first.clipped(second).area
    return shared / max(first.area + second.area - shared, 1e-12)


def _distinct(detections: Sequence[Detection], size: tuple[int, int]) -> list[Detection]:
    """Non-maximum suppression. It also drops a picture that fills the page, unless nothing else was found."""
    best: list[Detection] = []
    for each in sorted(detections, key=lambda each: -each.score):
        # The vendors count a box's last row and column of pixels as inside it.
        overlaps = ((other, iou(each.rect.padded(0.5, 0.5), other.rect.padded(0.5, 0.5))) for other in best)
        if all(overlap < (0.6 if other.name == each.name else 0.98) for other, overlap in overlaps):
            best.append(each)
    page = Rect(0, 0, *size)
    max_area = page.area * (0.82 if page.width > page.height else 0.93)
    kept = [each for each in best if each.name != "image" or each.rect.clipped(page).area <= max_area] or best
    return sorted(kept, key=detections.index)


def _without_contained(
    detections: list[Detection], containers: Collection[str], always_kept: Collection[str], min_share: float
) -> list[Detection]:
    """Of two that each lie in the other, the likelier stays. The vendors drop both, and so lose their text."""

    def is_inside(inner: Detection, outer: Detection) -> bool:
        may_be_dropped = inner is not outer and inner.name not in always_kept and outer.name in containers
        return may_be_dropped and inner.rect.share_inside(outer.rect) >= min_share

    def gives_way(each: Detection, other: Detection) -> bool:
        return is_inside(each, other) and not (is_inside(other, each) and each.score > other.score)

    return [each for each in detections if not any(gives_way(each, other) for other in detections)]


def _on_page(detections: list[Detection], size: tuple[int, int]) -> list[Detection]:
    """In whole pixels. A `reference` only groups the entries of a bibliography, which have regions of their own."""
    page = Rect(0, 0, *size)
    clipped = [replace(each, rect=Rect(*map(int, each.rect.clipped(page)))) for each in detections]
    return [each for each in clipped if each.rect.area and each.name != "reference"]


def _without_overlaps(detections: list[Detection]) -> list[Detection]:
    """Of two that mostly overlap, the larger stays. A picture may lie on text or in a table."""
    large_enough = [each for each in detections if min(each.rect.width, each.rect.height) >= _MIN_SIDE_PIXELS]
    dropped: list[Detection] = []
    for pair in combinations(large_enough, 2):
        if pair[0] in dropped or pair[1] in dropped:
            continue
        larger, smaller = sorted(pair, key=lambda each: -each.rect.area)
        overlap = smaller.rect.share_inside(larger.rect)
        names = {larger.name, smaller.name}
        if "inline_formula" in names and overlap > 0.5:
            dropped += [each for each in pair if each.name == "inline_formula"]
        elif overlap > 0.7 and not (len(names) == 2 and names & _PICTURES):
            dropped.append(smaller)
    return [each for each in large_enough if each not in dropped]


def _as_box(rect: Rect, size: tuple[int, int]) -> Box:
    width, height = size
    return rect.left / width, rect.top / height, rect.right / width, rect.bottom / height
