"""Files as pages of pixels, and what those pixels give away."""

import time

import numpy as np
import psutil
import pytest
from PIL import Image, ImageFilter, ImageOps

from benchmarks.pdfs import pdf, prose, text
from tests.client import at_once
from tests.documents import chinese, document, form, locked, numbered
from tests.pictures import noise, saved
from tests.pipeline import PAGES
from triptych.errors import BadRequest
from triptych.media.pages.source import PageSource
from triptych.settings import Limits
from triptych.types import PageRef

LETTER = pdf([text(prose(0, lines=20))])


def inspect(data, index=0, password=None, source=PAGES):
    return source.inspect(PageRef(document(data, password), index, 0), 144)


def scan(data):
    return inspect(data)[0]


@pytest.mark.parametrize("turn", range(4))
@pytest.mark.parametrize("kind", ["scan", "skewed", "inverted", "pdf", "one word"])
def test_a_turned_page_comes_out_upright(kind, turn):
    lines = [text(["noon"] if kind == "one word" else prose(0, lines=20))]
    upright = scan(pdf(lines))
    if kind == "skewed":
        upright = upright.rotate(1.5, Image.Resampling.BILINEAR, fillcolor="white")
    upright = ImageOps.invert(upright) if kind == "inverted" else upright
    is_pdf = kind in ("pdf", "one word")
    data = pdf(lines, page=f"/Rotate {90 * turn}") if is_pdf else saved(upright.rotate(-90 * turn, expand=True))
    image, page_info = inspect(data)
    assert (page_info.rotation, image.size) == (turn, upright.size)
    assert np.abs(np.asarray(image, float) - np.asarray(upright)).mean() < 3
    assert (page_info.width, page_info.height) == (upright.size[::-1] if turn % 2 else upright.size)


def test_blank_pages_and_pages_that_are_nearly_so():
    grain = np.random.default_rng(0).normal(0, 4, (1684, 1190, 1)) + np.linspace(200, 235, 1190)[:, None]
    behind = np.asarray(ImageOps.mirror(scan(LETTER)).filter(ImageFilter.GaussianBlur(1.5)))
    paper = (grain - (255 - behind) * 0.15).astype(np.uint8)
    paper[500:502, 300:302] = paper[:, :8] = 30  # dust, and the scanner's shadow
    blank = [
        pdf([""]),
        pdf(["3 Tr " + text(["an unseen layer"])]),
        saved(Image.fromarray(paper)),
        saved(noise(0, (1, 1))),
    ]
    faint = [pdf([text(["7"], size=9)]), pdf(["0.75 g " + text(["in pencil"])]), pdf(["1 1 0 rg " + text(["yellow"])])]
    assert [inspect(data)[1].blank for data in blank + faint] == [True] * 4 + [False] * 3


def test_a_forms_visible_entries_are_drawn_and_listed():
    image, page_info = inspect(form())
    ((value, box),) = page_info.fields
    assert (value, box) == ("Alice", pytest.approx((100 / 595, 142 / 842, 300 / 595, 162 / 842), abs=1e-3))
    assert image.convert("L").crop((200, 284, 600, 324)).getextrema()[0] < 80


def test_chinese_without_its_font_is_drawn_or_flagged():
    _, page_info = inspect(chinese())
    assert page_info.text == "春天的河水很清"
    assert page_info.missing_fonts == page_info.blank
    assert not inspect(LETTER)[1].missing_fonts


@pytest.mark.parametrize(
    ("data", "password", "cause"),
    [
        (locked(LETTER, "sésame"), None, "needs a password"),
        (locked(LETTER, "sésame"), "open", "password is wrong"),
        (numbered(9)[:-400], None, "cut off"),
        (numbered(9)[:2000], None, "cut off"),
        (b"", None, "empty"),
        (pdf([]), None, "no pages"),
        (b"PK\3\4 a Word file", None, "not a PDF or a readable image"),
        (numbered(2001), None, "more than 2,000 pages"),
    ],
    ids=range(8),
)
def test_each_bad_document_has_its_own_reason(data, password, cause):
    with pytest.raises(BadRequest, match=cause):
        PAGES.count(document(data, password))


def test_a_password_opens_a_document_only_for_those_who_send_it():
    data = locked(LETTER, "sésame")
    assert inspect(data, password="sésame")[0].tobytes() == scan(LETTER).tobytes()
    assert "sésame" not in repr(PageRef(document(data, "sésame"), 0))
    with pytest.raises(BadRequest, match="needs a password"):
        PAGES.count(document(data))


@pytest.mark.parametrize(
    "data", [b"\xef\xbb\xbf\n" + LETTER, LETTER + bytes(5000), LETTER + b"<html>" * 900, LETTER[:-7]], ids=range(4)
)
def test_what_downloads_add_or_drop_at_the_ends_changes_nothing(data):
    assert scan(data).tobytes() == scan(LETTER).tobytes()


@pytest.mark.parametrize(
    "data",
    [
        b"x" * 1500 + LETTER,
        b"BMX-Header: a value\r\n" * 40_000 + LETTER,
        LETTER + b"<p>Notice: not an object</p>" * 900,
        LETTER[: LETTER.rindex(b"startxref")] + b"%%EOF\n",
    ],
    ids=["junk", "junk that starts like a BMP", "a web page after it", "no startxref"],
)
def test_a_whole_pdf_is_read_whatever_surrounds_it(data):
    assert PAGES.count(document(data)) == 1
    assert scan(data).tobytes() == scan(LETTER).tobytes()


def test_junk_before_a_pdf_does_not_hide_that_it_is_cut_off():
    with pytest.raises(BadRequest, match="cut off"):
        PAGES.count(document(b"x" * 1500 + numbered(9)[:-400]))


@pytest.mark.parametrize("padding", [0, 2000])
def test_an_image_that_holds_a_pdf_is_an_image(padding):
    data = saved(noise(0), "JPEG", comment=b" " * padding + LETTER)
    assert PAGES.render(PageRef(document(data), 0), 144)[0].size == (40, 30)


def test_a_poster_is_drawn_smaller():
    _, page_info = inspect(pdf([text(["Big"], size=900, top=7000)], (14400, 10000)))
    assert (page_info.width, page_info.dpi) == (2560, 13)


def test_a_tiff_has_pages_and_an_animation_has_one():
    frames = [noise(n, (30 + n, 20)) for n in range(3)]
    tiff, gif = (saved(frames[0], kind, save_all=True, append_images=frames[1:]) for kind in ("TIFF", "GIF"))
    assert [PAGES.count(document(data)) for data in (tiff, gif)] == [3, 1]
    assert [PAGES.render(PageRef(document(tiff), n), 144)[0].tobytes() for n in range(3)] == [
        f.tobytes() for f in frames
    ]
    fax = saved(Image.new("1", (1728, 1100), 1), "TIFF", dpi=(204, 98), compression="group4")
    assert PAGES.render(PageRef(document(fax), 0), 144)[0].size == (1728, 2290)


def test_sixteen_documents_at_once_equal_one_at_a_time():
    def drawn(count):
        return [inspect(numbered(count), index)[0].tobytes() for index in (0, count - 1)]

    assert at_once(drawn, range(1, 17)) == [drawn(count) for count in range(1, 17)]


def test_a_page_that_stalls_or_crashes_the_reader_costs_only_itself():
    data = pdf(["50 w " + "0 0 m 600 9 9 800 600 800 c S " * 300_000, text(["fine"])])
    before, source = set(psutil.Process().children()), PageSource(Limits(render_seconds=3), 1)
    with pytest.raises(BadRequest, match="took over 3 seconds"):
        inspect(data, source=source)
    assert inspect(data, 1, source=source)[1].text == "fine"
    (reader,) = set(psutil.Process().children()) - before

    def slow_page():
        with pytest.raises(BadRequest, match="crashed"):
            inspect(data, source=source)

    at_once(lambda work: work(), [slow_page, lambda: time.sleep(0.5) or reader.kill()])
    assert inspect(data, 1, source=source)[1].text == "fine"
