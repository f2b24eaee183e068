"""The steps from a PDF page to its blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import pypdfium2.raw as raw

from triptych.documents.layer.annotations import Annotations, read_annotations
from triptych.documents.layer.blocks import BlockWriter
from triptych.documents.layer.characters import glyph_texts
from triptych.documents.layer.columns import single_columns
from triptych.documents.layer.figures import find_figures, is_lettering
from triptych.documents.layer.font_check import unsound_glyphs
from triptych.documents.layer.formulas import stack_formulas, stack_matrices
from triptych.documents.layer.geometry import EM, Frame, Rect, clusters, union
from triptych.documents.layer.glyphs import Font, Glyphs, read_glyphs, upright_frame
from triptych.documents.layer.graphics import Graphics, page_objects, read_graphics
from triptych.documents.layer.inline import InlineWriter
from triptych.documents.layer.lines import Line, build_lines
from triptych.documents.layer.margins import find_margins
from triptych.documents.layer.marks import drawn_marks
from triptych.documents.layer.paragraphs import BodyStyle, Paragraph, find_paragraphs
from triptych.documents.layer.parts import Figure, Part, Table
from triptych.documents.layer.shaped_scripts import mend_clusters
from triptych.documents.layer.tables import aligned_tables, ruled_tables, tagged_tables
from triptych.documents.layer.tags import read_tags
from triptych.documents.layer.visibility import Renderer, Renderings, unexplained_text, visible_glyphs
from triptych.documents.layer.words import Word, build_words, mark_struck_out
from triptych.documents.types import PagePlan
from triptych.media.pages.pdfium import Pdf, fonts_are_missing
from triptych.text.page import UNKNOWN

# The model reads the whole page if more than this share of its glyphs is unsound, or if it has more crops than this.
_MAX_UNSOUND_SHARE = 0.4
_MAX_CROPS = 24
# A page with more glyphs is a map or a data dump, whose layout would outlast the time limit.
_MAX_GLYPHS = 200_000
_MAX_MASKED_GLYPHS = 400
# As a share of the page's height. A logo in this band is not read.
_LOGO_BAND = 0.085


@dataclass(frozen=True)
class _Content:
    """What a viewer shows of a page."""

    frame: Frame
    words: list[Word]
    graphics: Graphics
    annotations: Annotations
    renderings: Renderings
    missing_fonts: bool


def plan_page(pdf: Pdf, index: int, dpi: int) -> PagePlan:
    with pdf.page(index) as page:
        text_page = page.get_textpage()
        page_info = pdf.describe(page, text_page, index, dpi)
        content = _read_content(page, text_page) if 0 < text_page.count_chars() <= _MAX_GLYPHS else None
        if not content or not content.words:
            is_blank = _is_empty(page)
            missing_fonts = content is not None and content.missing_fonts
            return PagePlan(replace(page_info, blank=is_blank, missing_fonts=missing_fonts), is_scan=not is_blank)
        writer = _lay_out(content, index == 0, _finder(pdf, index))
    text = "".join(word.text for word in content.words)
    crop_area = sum(Rect(*crop.box).area for crop in writer.crops.values())
    is_scan = text.count(UNKNOWN) > _MAX_UNSOUND_SHARE * len(text) or len(writer.crops) > _MAX_CROPS or crop_area > 0.6
    page_info = replace(page_info, rotation=content.frame.rotation, missing_fonts=content.missing_fonts)
    links = tuple(dict.fromkeys(word.link for word in content.words if word.link))
    return PagePlan(page_info, tuple(writer.blocks), {} if is_scan else writer.crops, is_scan, links)


def _is_empty(page: Any) -> bool:
    """A scan's paper is never of one colour, so a page with an image is left to the test for scans."""
    if any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])):
        return False
    pixels = page.render(1000 / max(page.get_size())).to_numpy()
    return bool((pixels == pixels[0, 0]).all())


def _read_content(page: Any, text_page: Any) -> _Content | None:
    glyphs, text_objects = read_glyphs(text_page)
    if not len(glyphs):
        return None
    frame = upright_frame(page, glyphs, text_objects)
    glyphs = glyphs.in_frame(frame, text_objects)
    objects = page_objects(page)
    renderer = Renderer(page, frame)
    shown = renderer.render()
    background = renderer.render([each.handle for each in objects if each.type == raw.FPDF_PAGEOBJ_TEXT])
    renderings = Renderings(shown, background, frame.page)

    visible = visible_glyphs(glyphs, text_objects, renderer, renderings)
    missing_fonts = not visible.all() and fonts_are_missing(page, text_page, np.rot90(shown, -frame.rotation))
    unseen = glyphs.select(~visible)
    glyphs = mend_clusters(glyphs.select(visible), renderings)
    annotations = read_annotations(page, frame)
    graphics = read_graphics(objects, frame, renderings)
    graphics.images += annotations.drawings
    words = []
    if len(glyphs):
        texts = glyph_texts(glyphs, text_objects, unsound_glyphs(glyphs, text_objects, renderings))
        words = build_words(glyphs, texts, text_objects, read_tags(page), annotations.links)
        words += _unlisted_words(words, renderings)
        words += _masked_words(unseen, words, renderings)
        words += drawn_marks(words, graphics, renderings)
        words += [_form_entry(value, rect, words) for value, rect in annotations.entries]
    return _Content(frame, words, graphics, annotations, renderings, missing_fonts)


def _unlisted_words(words: list[Word], renderings: Renderings) -> list[Word]:
    """An unknown word for each piece of text that is drawn, but that the layer does not list."""
    cells = unexplained_text(renderings, [word.box.padded(0.2 * word.size, 0) for word in words])
    boxes = [union(cells[index] for index in group) for group in clusters(cells, 1) if len(group) > 1]
    return [Word(UNKNOWN, box, box.y + EM / 4, EM, Font(), len(words)) for box in boxes]


def _masked_words(unseen: Glyphs, words: list[Word], renderings: Renderings) -> list[Word]:
    """Text that is filled with a gradient is painted through a mask, and its glyphs themselves change nothing.

    It becomes an unknown word for each of its lines, unless a word that shows is there already.
    """
    if len(unseen) > _MAX_MASKED_GLYPHS:
        return []
    inks = [Rect(*ink).padded(size / 4, 0) for ink, size in zip(unseen.ink.tolist(), unseen.size.tolist(), strict=True)]
    boxes = [union(Rect(*unseen.ink[index]) for index in group) for group in clusters(inks, 0)]
    boxes = [box for box in boxes if not any(box.holds_centre(word.box) for word in words)]
    return [Word(UNKNOWN, b, b.bottom, b.height, Font(), len(words)) for b in boxes if is_lettering(b, renderings)]


def _form_entry(value: str, rect: Rect, words: list[Word]) -> Word:
    """It is put on the line of its label, if that stands beside it."""
    beside = [word for word in words if rect.top < word.box.y < rect.bottom]
    label = min(beside, key=lambda word: -word.box.x_overlap(rect), default=None)
    baseline = label.baseline if label else min(rect.y + EM / 4, rect.top + 1.2 * EM)
    box = Rect(rect.left + 2, baseline - 0.7 * EM, min(rect.right, rect.left + 2 + 0.5 * EM * len(value)), baseline)
    order = label.order if label else len(words)
    return Word(
        value, box, baseline, label.size if label else EM, Font(), order, has_leading_space=True, is_form_entry=True
    )


def _lay_out(content: _Content, is_first_page: bool, is_on_other_page: Callable[[str], bool]) -> BlockWriter:
    graphics = content.graphics
    page = content.frame.page
    words, graphics.horizontal = stack_formulas(content.words, graphics.horizontal)
    graphics.horizontal = mark_struck_out(words, graphics.horizontal)
    tables, words = tagged_tables(words)
    lines = stack_matrices(build_lines(words, graphics.vertical))
    writer = BlockWriter(content.frame, InlineWriter([*lines, *(line for table in tables for line in table.lines)]))

    more_tables, lines = ruled_tables(lines, graphics)
    tables += more_tables
    figures, lines = find_figures(lines, tables, graphics, content.renderings)
    in_parts = [line for table in tables for line in table.lines] + [line for each in figures for line in each.lines]
    header, footer = (
        [line for line in margin if line in lines]
        for margin in find_margins([*lines, *in_parts], page, is_first_page, is_on_other_page)
    )
    rotated = [line for line in lines if not line.words[0].upright]
    body = [line for line in lines if line.words[0].upright and line not in header and line not in footer]

    parts: list[Part] = [*body, *tables, *(_unread_if_logo(figure, page) for figure in figures)]
    columns = [_with_tables(column, graphics) for column in single_columns(parts, graphics.horizontal)]
    style = BodyStyle.of([[part for part in column if isinstance(part, Line)] for column in columns], page)
    writer.add_margin("header", header)
    for column in columns:
        _write_column(column, style, writer)
    for line in sorted(rotated, key=lambda line: line.order):
        writer.add_paragraph(Paragraph([line], line.box.right))
    writer.add_margin("footer", footer)
    return writer


def _unread_if_logo(figure: Figure, page: Rect) -> Figure:
    """A picture in the page's margin is a logo, whose text is not read. A single line of lettering is no logo."""
    in_margin = figure.box.bottom < _LOGO_BAND * page.height or figure.box.top > (1 - _LOGO_BAND) * page.height
    is_one_line = figure.is_lettering and figure.box.height < 1.4 * EM
    return Figure(figure.box, figure.lines) if in_margin and not is_one_line else figure


def _with_tables(column: list[Part], graphics: Graphics) -> list[Part]:
    """The column's parts from the top, with its unruled tables found. Text that shares a row becomes one line."""
    parts: list[Part] = []
    for is_text, group in groupby(sorted(column, key=lambda part: part.box.y), lambda part: isinstance(part, Line)):
        run = list(group)
        parts += aligned_tables([part for part in run if isinstance(part, Line)], graphics) if is_text else run
    return parts


def _write_column(column: list[Part], style: BodyStyle, writer: BlockWriter) -> None:
    lines: list[Line] = []
    bounds = union(part.box for part in [each for each in column if isinstance(each, Line)] or column)
    for part in [*column, None]:
        if isinstance(part, Line):
            lines.append(part)
            continue
        for paragraph in find_paragraphs(lines, bounds, style):
            writer.add_paragraph(paragraph)
        lines = []
        if isinstance(part, Table):
            writer.add_table(part)
        elif part:
            writer.add_figure(part)


def _finder(pdf: Pdf, index: int) -> Callable[[str], bool]:
    """Tells whether a text is at an edge of one of the two pages before. For the first page, it looks at the next."""

    @cache
    def rows_on(other: int) -> list[str]:
        with pdf.page(other) as page:
            rows = page.get_textpage().get_text_range(errors="replace").splitlines()
        # A header or a footer is drawn before or after the body.
        return ["".join(row.split()) for row in rows[:4] + rows[-4:]]

    def is_on_other_page(text: str) -> bool:
        wanted = "".join(text.split())
        others = [other for other in ((index - 1, index - 2) if index else (1,)) if 0 <= other < pdf.count()]
        return len(wanted) > 3 and any(wanted in row for other in others for row in rows_on(other))

    return is_on_other_page
