"""A scan's words are found in its searchable copy, where the page shows them, and the page looks the same."""

import io
import shutil
import subprocess

import numpy as np
import pypdf
import pypdfium2
import pytest
from PIL import Image
from pypdf.constants import UserAccessPermissions
from pypdf.generic import RectangleObject

from benchmarks.pdfs import pdf, prose, text
from tests.documents import at, document, locked
from tests.pipeline import PAGES
from triptych.documents.layer.geometry import unrotate
from triptych.documents.searchable import ScannedText, scanned_text, searchable_pdf
from triptych.errors import BadRequest
from triptych.text.page import Block, Cell, Page
from triptych.types import PageInfo

SIZE = (400, 240)
LINES = prose(3, lines=7, words=8)
ORIGINAL = pdf([text(LINES, top=200, left=30)], SIZE)
BOX = (0.06, 0.11, 0.95, 0.57)
READ = ScannedText(0, 0, ((BOX, " ".join(LINES)),))

needs_poppler = pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext is not installed")


def pictured(data, index=0, password=None):
    return pypdfium2.PdfDocument(data, password)[index].render(2).to_pil().convert("RGB")


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, dpi=(144, 144), **options)
    return file.getvalue()


def rewritten(data, change):
    writer, file = pypdf.PdfWriter(clone_from=io.BytesIO(data)), io.BytesIO()
    change(writer)
    writer.write(file)
    return file.getvalue()


def export(data, *texts, password=None):
    return searchable_pdf(PAGES, document(data, password), iter(texts))


def words(data, index=0, password=None):
    return pypdfium2.PdfDocument(data, password)[index].get_textpage().get_text_range().split()


def word_centres(data):
    """In PDF space."""
    layer = pypdfium2.PdfDocument(data)[0].get_textpage()
    centres, boxes = [], []
    for index, character in enumerate(layer.get_text_range() + " "):
        if not character.isspace():
            boxes.append(layer.get_charbox(index))
        elif boxes:
            centres.append((np.min(boxes, 0)[:2] + np.max(boxes, 0)[2:]) / 2)
            boxes = []
    return np.array(centres)


def pdftotext(data):
    return subprocess.run(["pdftotext", "-", "-"], input=data, capture_output=True, check=True).stdout.decode()


IMAGE = pictured(ORIGINAL)
SCAN = saved(IMAGE, "PDF")


def test_each_word_lies_on_its_ink_and_the_page_looks_the_same():
    result = export(SCAN, READ)
    assert words(SCAN) == [] and words(result) == words(ORIGINAL)
    assert np.abs(word_centres(result) - word_centres(ORIGINAL)).max() < 4
    assert pictured(result) == pictured(SCAN)


def test_a_hyphenated_word_stays_whole_and_the_others_keep_their_places():
    lines = ["The children of the nor-", "thern island build a win-", "dow in the little yellow shel-", "ter on a hill"]
    original = pdf([text(lines, top=200, left=30)], SIZE)
    read = " ".join(lines).replace("- ", "")
    result = export(saved(pictured(original), "PDF"), ScannedText(0, 0, ((BOX, read),)))
    assert words(result) == read.split()
    last_line = pdf([at(30, 155, lines[3])], SIZE)
    assert np.abs(word_centres(result)[-3:] - word_centres(last_line)[-3:]).max() < 4


def test_words_follow_the_lines_of_a_skewed_scan():
    result = export(saved(IMAGE.rotate(2, Image.Resampling.BICUBIC, fillcolor="white"), "PDF"), READ)
    cos, sin = np.cos(np.radians(2)), np.sin(np.radians(2))
    centre = np.divide(SIZE, 2)
    expected = (word_centres(ORIGINAL) - centre) @ [[cos, sin], [-sin, cos]] + centre
    assert words(result) == words(ORIGINAL)
    assert np.abs(word_centres(result) - expected).max() < 4


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_rotated_and_cropped_page_that_the_model_read_upright(turns):
    def change(writer):
        writer.pages[0].rotate(90 * turns).cropbox = RectangleObject((20, 90, 390, 220))

    scan = rewritten(SCAN, change)
    result = export(scan, ScannedText(0, turns, ((unrotate((0.01, 0.04, 0.99, 0.9), turns), " ".join(LINES)),)))
    assert pictured(result) == pictured(scan)
    upright = rewritten(result, lambda writer: writer.pages[0].rotate(-90 * turns))
    assert np.abs(word_centres(upright) - word_centres(ORIGINAL)).max() < 4


def test_a_tables_words_lie_in_their_cells_despite_its_rules():
    rows = [["Item", "Price"], ["Green tea", "4.50"], ["Milk", "12"], ["Rye bread", "3"]]
    cells = [Cell(value, row, column) for row, values in enumerate(rows) for column, value in enumerate(values)]
    content = "".join(at(40 + 200 * cell.column, 186 - 20 * cell.row, cell.text) for cell in cells)
    content += "".join(f"30 {180 - 20 * row} 170 20 re 200 {180 - 20 * row} 170 20 re S " for row in range(4))
    table = pdf([content], SIZE)
    page = Page(0, "ok", PageInfo(800, 480, 144), (Block("table", (0.07, 0.16, 0.93, 0.51), cells=tuple(cells)),))
    result = export(saved(pictured(table), "PDF"), scanned_text(page))
    assert np.abs(word_centres(result) - word_centres(table)).max() < 4


@needs_poppler
def test_pdftotext_finds_words_in_any_script_even_where_no_ink_fits():
    lines = ["Grüße (a\\b) à Łódź", "Привет мир", "春天的河水很清𠮷", "नमस्ते दुनिया", "שלום עולם", "مرحبا بالعالم"]
    regions = tuple(((0.1, 0.6 + 0.06 * row, 0.5, 0.65 + 0.06 * row), line) for row, line in enumerate(lines))
    found = pdftotext(export(SCAN, ScannedText(0, 0, READ.regions + regions)))
    assert [line for line in LINES + lines if line not in found] == []


def test_a_sound_text_layer_is_not_doubled():
    misread = ScannedText(0, 0, ((BOX, " ".join(LINES).replace("the", "tlie", 2)),))
    assert export(ORIGINAL, misread) == ORIGINAL
    stamp = pypdf.PdfReader(io.BytesIO(pdf([at(30, 90, "Received Monday")], SIZE))).pages[0]
    stamped = rewritten(SCAN, lambda writer: writer.pages[0].merge_page(stamp))
    whole = ScannedText(0, 0, (((0.06, 0.11, 0.95, 0.66), " ".join([*LINES, "Received Monday"])),))
    result = export(stamped, whole)
    assert sorted(words(result)) == sorted([*words(ORIGINAL), "Received", "Monday"])
    assert export(result, whole) == result


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_an_image_becomes_a_page_with_the_same_pixels(format):
    image = IMAGE.copy()
    image.paste("red", (0, 400, 100, 480))
    data = saved(image, format)
    result = export(data, READ)
    assert words(result) == words(ORIGINAL)
    assert np.abs(np.subtract(pictured(result), Image.open(io.BytesIO(data)), dtype=int)).mean() < 0.5


def test_a_photo_is_set_upright_by_its_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    result = export(saved(IMAGE.rotate(90, expand=True), "JPEG", exif=exif, quality=95), READ)
    assert words(result) == words(ORIGINAL)
    assert np.abs(np.subtract(pictured(result), IMAGE, dtype=int)).mean() < 2


def test_a_tiff_keeps_all_its_pages_and_only_those_read_get_text():
    frames = [IMAGE.convert("1", dither=Image.Dither.NONE), IMAGE.convert("L"), IMAGE.copy()]
    tiff = saved(frames[0], "TIFF", save_all=True, append_images=frames[1:])
    result = export(tiff, ScannedText(2, 0, ((BOX, "Другой текст"),)), READ)
    assert [words(result, index) for index in range(3)] == [words(ORIGINAL), [], ["Другой", "текст"]]
    assert [pictured(result, index).tobytes() for index in range(3)] == [f.convert("RGB").tobytes() for f in frames]


def test_a_locked_scan_stays_locked_and_keeps_its_permissions():
    result = export(locked(SCAN, "sésame"), READ, password="sésame")
    assert words(result, password="sésame") == words(ORIGINAL)
    assert pictured(result, password="sésame") == pictured(SCAN)
    with pytest.raises(pypdfium2.PdfiumError, match="password"):
        words(result)
    only_print = UserAccessPermissions.PRINT
    restricted = rewritten(SCAN, lambda writer: writer.encrypt("", "owner", permissions_flag=only_print))
    permissions = pypdf.PdfReader(io.BytesIO(export(restricted, READ))).user_access_permissions
    assert only_print in permissions and UserAccessPermissions.MODIFY not in permissions


def test_only_what_the_model_read_is_kept_and_as_plain_text():
    blocks = (
        Block("text", BOX, r"**Bold** [link](http://a.example) 2 \* 3 x<sup>2</sup> $CO_{2}$"),
        Block("list_item", BOX, "Second", mark="2."),
        Block("text", BOX, "In the layer", source="text_layer"),
        Block("formula", BOX, r"\frac{a}{b}"),
    )
    kept = scanned_text(Page(4, "ok", PageInfo(10, 10, 72, rotation=1), blocks))
    assert kept == ScannedText(4, 1, ((BOX, "Bold link 2 * 3 x2 CO2"), (BOX, "2. Second")))


def test_an_office_file_is_refused():
    with pytest.raises(BadRequest, match="only of a PDF or an image"):
        export(b"<!doctype html><p>Hello")
