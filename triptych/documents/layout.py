"""Makes a page of its plan and the model's readings, in the coordinates of the page as it is displayed."""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from PIL import Image

from triptych.documents.confidence import with_scores
from triptych.documents.layer.geometry import Rect, clusters, union, unrotate
from triptych.documents.reconcile import reconcile
from triptych.documents.types import Mode, PageOptions, PagePlan, Reading
from triptych.text.dialect import BaseDialect, Dialect
from triptych.text.markdown import escape
from triptych.text.page import UNKNOWN, Block, Page, Status
from triptych.types import Box, PageInfo

_WHOLE_PAGE = (0.0, 0.0, 1.0, 1.0)
# As a share of an image's sides. A parser's boxes are no more exact than this.
_SLACK = 0.012


def lay_out(index: int, plan: PagePlan, readings: Sequence[Reading], dialect: BaseDialect | None, mode: Mode) -> Page:
    """For a scan, the first reading is the whole page's, and any others are its parts'."""
    page_info = readings[0].page_info if plan.is_scan else plan.page_info
    assert page_info
    found = [_read_blocks(reading, dialect) for reading in readings]
    if plan.is_scan:
        blocks = [block for each, _ in found for block in each]
        unread = [box for _, each in found for box in each]
        if mode == "text" and not page_info.blank:
            unread = [_WHOLE_PAGE]
        blocks = _with_layer(blocks, plan.blocks, is_read=mode != "text")
        _insert_form_values(blocks, page_info)
    else:
        by_crop = {reading.page_info.crop: each for reading, (each, _) in zip(readings, found, strict=True)}
        blocks = []
        for position, block in enumerate(plan.blocks):
            merged = reconcile(block, by_crop.get(plan.crops[position], [])) if position in plan.crops else [block]
            blocks += plan.fallbacks.get(position, merged) if merged == [block] else merged
        blocks = _without_second_readings(blocks)
        pictures = [crop.box for position, crop in plan.crops.items() if plan.blocks[position].label == "picture"]
        unread = pictures if mode == "text" else []
    unread += [block.box for block in blocks if block.source == "text_layer" and UNKNOWN in block.all_text]
    blocks = [block for block in blocks if block.source == "model" or not _is_mostly_unknown(block)]

    outputs = [reading.output for reading in readings if reading.output]
    # What the model failed to read of a crop is still there from the layer, or is among the unread.
    endings = [output.end for output in outputs if output.end != "ok" and plan.is_scan]
    status: Status = "ok"
    if endings:
        status = endings[0]
    elif page_info.missing_fonts:
        status = "missing_fonts"
    elif page_info.blank and not blocks:
        status = "blank"
    elif unread and mode != "model":
        status = "incomplete"
    return Page(
        index,
        status,
        replace(page_info, text="", text_boxes=()),
        tuple(blocks),
        tokens=sum(output.tokens for output in outputs),
        retries=sum(output.retries for output in outputs),
        unread=tuple(unread),
        links=plan.links,
        bookmarks=plan.bookmarks,
    )


def with_images(page: Page, render: Callable[[], Image.Image], options: PageOptions) -> Page:
    """`render` returns the page as it is displayed."""
    page_info = page.page_info
    assert page_info
    if options.with_images:
        blocks = (
            replace(block, image=as_jpeg(render().crop(pixel_box(block.box, page_info))))
            if block.label == "picture"
            else block
            for block in page.blocks
        )
        page = replace(page, blocks=tuple(blocks))
    return replace(page, image=as_jpeg(render())) if options.with_page and not page_info.blank else page


def pixel_box(box: Box, page_info: PageInfo) -> tuple[int, int, int, int]:
    """The box in pixels. It begins inside the page, and is at least one pixel wide and high."""
    left = min(round(box[0] * page_info.width), page_info.width - 1)
    top = min(round(box[1] * page_info.height), page_info.height - 1)
    right = max(round(box[2] * page_info.width), left + 1)
    bottom = max(round(box[3] * page_info.height), top + 1)
    return left, top, right, bottom


def _read_blocks(reading: Reading, dialect: BaseDialect | None) -> tuple[list[Block], list[Box]]:
    """The blocks that the model wrote, and the places where the image has text that none of them covers."""
    page_info = reading.page_info
    if not reading.output or not dialect:
        return [], []
    blocks = dialect.read(reading.output.text) if isinstance(dialect, Dialect) else list(reading.blocks)
    blocks = with_scores(blocks, reading.output.scores)
    text_boxes = [Rect(*box) for box in page_info.text_boxes]
    covers = [Rect(*block.box).padded(_SLACK, _SLACK) for block in blocks]
    missed = [box for box in text_boxes if not any(cover.holds_centre(box) for cover in covers)]
    # A single piece may be a smudge, or a part of a drawing.
    unread = [union(missed[index] for index in group) for group in clusters(missed, _SLACK) if len(group) > 1]
    blocks = [replace(block, box=_on_page(block.box, page_info)) for block in blocks]
    if page_info.crop:
        # A parser may write a block again, or invent one on the blank paper around a crop. A crop has no margins.
        crop = Rect(*page_info.crop.box)
        inside = [block for block in blocks if Rect(*block.box).clipped(crop).area]
        if isinstance(dialect, Dialect):
            inside = list({(block.box, block.all_text): block for block in inside}.values())
        blocks = [replace(block, box=Rect(*block.box).clipped(crop)) for block in inside]
        blocks = [replace(block, label="text") if block.label in ("header", "footer") else block for block in blocks]
    return blocks, [_on_page(box, page_info) for box in unread]


def _on_page(box: Box, page_info: PageInfo) -> Box:
    """From the image that the model saw."""
    view = Rect(*page_info.view)
    left, top, right, bottom = unrotate(box, page_info.rotation)
    x0, x1 = (min(max(view.left + x * view.width, 0), 1) for x in (left, right))
    y0, y1 = (min(max(view.top + y * view.height, 0), 1) for y in (top, bottom))
    return x0, y0, x1, y1


def _is_mostly_unknown(block: Block) -> bool:
    return 2 * block.all_text.count(UNKNOWN) > len("".join(block.all_text.split()))


def _with_layer(blocks: list[Block], layer: Sequence[Block], is_read: bool) -> list[Block]:
    """A page that the model read whole may have some sound text too, such as a stamp on a scan. That text wins."""
    if not is_read:
        return list(layer)
    for block in layer:
        box = Rect(*block.box)
        if not block.all_text or UNKNOWN in block.all_text:
            continue
        same = [each for each in blocks if Rect(*each.box).share_inside(box.padded(_SLACK, _SLACK)) > 0.7]
        around = [each for each in blocks if each.all_text and box.share_inside(Rect(*each.box)) > 0.5]
        if same or not around:
            above = max((i + 1 for i, each in enumerate(blocks) if each.box[3] < box.y), default=0)
            blocks.insert(blocks.index(same[0]) if same else above, block)
            blocks = [each for each in blocks if each not in same]
    return blocks


def _without_second_readings(blocks: list[Block]) -> list[Block]:
    """A picture's crop also shows any text of the layer that lies on the picture."""
    layer = [Rect(*block.box) for block in blocks if block.source == "text_layer" and block.all_text.strip(UNKNOWN)]
    return [
        block
        for block in blocks
        if block.source == "text_layer"
        or block.label == "formula"
        or sum(Rect(*block.box).share_inside(box) for box in layer) < 0.5
    ]


def _insert_form_values(blocks: list[Block], page_info: PageInfo) -> None:
    """Adds each form value that the model skipped, after the last block that begins above the field's bottom edge."""
    body = [block for block in blocks if block.label not in ("header", "footer")]
    for value, box in page_info.fields:
        nearby = [block for block in body if Rect(*block.box).clipped(Rect(*box)).area]
        nearby_text = " ".join(" ".join([block.text, *(escape(cell.text) for cell in block.cells)]) for block in nearby)
        text = escape(" ".join(value.split()))
        if not re.search(rf"(?<!\w){re.escape(text)}(?!\w)", " ".join(nearby_text.split())):
            position = max((i + 1 for i, block in enumerate(blocks) if block.box[1] < box[3]), default=0)
            blocks.insert(position, Block("form_value", box, text, source="text_layer"))


def as_jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()
