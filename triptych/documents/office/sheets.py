"""An XLSX file, with a page for each sheet. Each area of cells that touch is a table."""

import io
import re
import zipfile
from dataclasses import replace
from itertools import takewhile
from typing import Any

import openpyxl
from docling.backend.msexcel_backend import MsExcelDocumentBackend
from docling.datamodel.backend_options import MsExcelBackendOptions

from triptych.documents.office.backends import archive_options, open_backend
from triptych.documents.office.blocks import BlockReader
from triptych.documents.office.inline import Span, to_markdown
from triptych.documents.office.number_formats import displayed
from triptych.documents.office.pages import Part, flowing_page
from triptych.documents.office.tables import check_cell_count
from triptych.media.pages.source import check_page_count
from triptych.settings import Limits
from triptych.text.page import Page

_CHUNK_BYTES = 2**20
# An empty cell that only has a style is written as <c/>, and so does not count.
_CELL_END = re.compile(rb"</(?:\w+:)?c>")
# It also matches most dates, and amounts with a currency's sign.
_NUMBER = re.compile(r"\W*\d[\d\W]*")
_FORMULA_WITHOUT_VALUE = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")


def read_xlsx(data: bytes, limits: Limits) -> list[Page]:
    has_uncalculated_formulas = _scan_sheets(data)
    backend = open_backend(MsExcelDocumentBackend, MsExcelBackendOptions(**archive_options(limits)), data, "xlsx")
    workbook = backend.workbook
    check_page_count(len(workbook.sheetnames), limits.max_pages)
    if has_uncalculated_formulas:
        _show_formulas(workbook, data)
    for sheet in workbook.worksheets:
        sheet.sheet_state = "visible"
        # openpyxl's public iterators would create every empty cell between the filled ones.
        for cell in sheet._cells.values():
            if isinstance(cell.value, str):
                # Excel saves a carriage return as this, and openpyxl leaves it so.
                if "_x000D_" in cell.value:
                    cell.value = re.sub("_x000D_\n?", "\n", cell.value)
            elif cell.value is not None:
                cell.value = displayed(cell.value, cell.number_format)
    document = backend.convert()
    reader = BlockReader(document, limits)
    groups = [child.resolve(document) for child in document.body.children]
    sheets = [group for group in groups if group.label == "sheet"]
    return [_page(index, sheet.name, reader.read(sheet)) for index, sheet in enumerate(sheets)]


def _page(index: int, name: str, parts: list[Part]) -> Page:
    heading = Part.of("heading", to_markdown([Span(name)]), mark="##")
    parts = [each for part in parts for each in _with_titles_apart(part)]
    return flowing_page(index, [heading, *_joined_across_empty_rows(parts)] if parts else [])


def _with_titles_apart(part: Part) -> list[Part]:
    """Rows that have only a first value, right above a full row of words, are titles and not the table's header."""
    cells = part.block.cells
    start = next((cell.row for cell in cells if cell.column and cell.text), 0)
    titles = [cell for cell in cells if cell.row < start]
    header = [cell.text for cell in cells if cell.row == start]
    is_header = len(header) > 2 and all(text and not _NUMBER.fullmatch(text) for text in header)
    if not titles or not is_header or any(cell.row + cell.rows > start for cell in titles):
        return [part]
    rest = tuple(replace(cell, row=cell.row - start) for cell in cells if cell.row >= start)
    texts = [Part.of("text", to_markdown([Span(cell.text)])) for cell in titles if cell.text]
    return [*texts, replace(part, block=replace(part.block, cells=rest))]


def _joined_across_empty_rows(parts: list[Part]) -> list[Part]:
    """An empty row inside a table would otherwise end it, and make a header of the next row of values."""
    groups: list[list[Part]] = []
    for part in parts:
        if groups and _continues(groups[-1][0], groups[-1][-1], part):
            groups[-1].append(part)
        else:
            groups.append([part])
    joined = []
    for first, *rest in groups:
        cells = list(first.block.cells)
        for part in rest:
            offset = cells[-1].row + cells[-1].rows
            cells += [replace(cell, row=cell.row + offset) for cell in part.block.cells]
        joined.append(replace(first, block=replace(first.block, cells=tuple(cells))))
    return joined


def _continues(first: Part, previous: Part, part: Part) -> bool:
    """Whether the part is one empty row below in the same columns, and begins with a number under a header's word."""
    if not (first.block.cells and part.block.cells and previous.place and part.place):
        return False
    left, _, right, bottom = previous.place
    if part.place[:3] != (left, bottom + 1, right):
        return False
    header = takewhile(lambda cell: cell.row == 0, first.block.cells)
    named_columns = {cell.column for cell in header if cell.text and not _NUMBER.fullmatch(cell.text)}
    first_row = takewhile(lambda cell: cell.row == 0, part.block.cells)
    return any(cell.column in named_columns and _NUMBER.fullmatch(cell.text) for cell in first_row)


def _scan_sheets(data: bytes) -> bool:
    """Refuses too many cells before any is parsed. Returns whether some formula was saved without its result."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    cells = 0
    is_uncalculated = False
    for name in archive.namelist():
        if name.startswith("xl/worksheets/"):
            with archive.open(name) as sheet:
                end = b""
                while chunk := sheet.read(_CHUNK_BYTES):
                    # A tag may lie across two chunks.
                    cells += len(_CELL_END.findall(end + chunk)) - len(_CELL_END.findall(end))
                    check_cell_count(cells)
                    is_uncalculated |= bool(_FORMULA_WITHOUT_VALUE.search(end + chunk))
                    end = chunk[-32:]
    return is_uncalculated


def _show_formulas(workbook: Any, data: bytes) -> None:
    """Programs that write a workbook seldom calculate it. Such a cell shows its formula, so that it is not empty."""
    formulas = openpyxl.load_workbook(io.BytesIO(data), read_only=True)
    for sheet in formulas.worksheets:
        sheet.reset_dimensions()
        for row in sheet.iter_rows():
            for formula in row:
                if formula.data_type != "f":
                    continue
                cell = workbook[sheet.title].cell(formula.row, formula.column)
                # A formula whose result is the empty string has the type of a string.
                if cell.value is None and cell.data_type == "n":
                    cell.value = formula.value if isinstance(formula.value, str) else getattr(formula.value, "text", "")
