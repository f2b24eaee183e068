"""`mode: auto`: the text layer together with a scripted model, and pages of any shape."""

import asyncio
import math

import numpy as np
import pytest
from PIL import Image

from benchmarks.pdfs import pdf, prose, text
from tests.documents import at, document, numbered, standard_font, stream, with_font_map
from tests.pictures import noise, saved
from tests.pipeline import PAGES
from tests.scripted_parser import AT, TOKENIZER, Scripted, saying
from triptych.documents.loops import loop_start
from triptych.documents.reconcile import reconcile
from triptych.documents.task import ParseTask
from triptych.media.pages.ink import likely_rotations
from triptych.models.idefics3.doctags import DOCTAGS
from triptych.text.page import Block, Cell
from triptych.types import PageRef

SOUND = prose(0, lines=6)
# The middle of a crop's paper, where the crop is.
CENTRE = "<loc_100><loc_240><loc_400><loc_260>"
WHOLE = "<loc_0><loc_0><loc_500><loc_500>"
BOX = (0, 0, 1, 1)


def rendered(data):
    return PAGES.render(PageRef(document(data), 0), 144)[0]


def with_picture(image):
    grey = image.convert("L")
    entries = f"/Subtype /Image /Width {grey.width} /Height {grey.height} /BitsPerComponent 8 /ColorSpace /DeviceGray"
    picture = stream(grey.tobytes().hex() + ">", f"{entries} /Filter /ASCIIHexDecode")
    content = f"{text(SOUND)} {grey.width / 2} 0 0 {grey.height / 2} 60 300 cm /I Do"
    return pdf([content], page="/Resources << /Font << /F1 3 0 R >> /XObject << /I 4 0 R >> >>", more=[picture])


def fraction():
    content = at(250, 600, "y", font="F2") + at(259, 600, "=") + at(272, 608, "7") + at(272.5, 592, "x", font="F2")
    return pdf([f"{content} 270 603 11 0.5 re f {text(SOUND, top=400)}"] * 3, more=[standard_font("Times-Italic")])


async def test_a_text_page_neither_uses_the_model_nor_waits_for_it():
    stages = Scripted(lambda *_: (f"<text>{AT}slow</text>", 0.99), seconds=lambda _: 30)
    task = ParseTask(stages.task_context, 2, 4)
    scans = asyncio.create_task(stages.pages(numbered(20), task=task))
    await asyncio.sleep(0.3)
    (page,) = await asyncio.wait_for(stages.pages(pdf([text(["At once."])]), task=task, mode="auto"), 20)
    assert (page["markdown"], stages.generated) == ("At once.", 0)
    scans.cancel()


async def test_the_crops_of_all_pages_are_read_together_and_the_layers_digits_win():
    stages = saying(f"<formula>{WHOLE}y = \\frac {{ 1 }} {{ x }}</formula>")
    stages.seconds = lambda _: 0.5
    pages = await stages.pages(fraction(), mode="auto")
    assert {(page["blocks"][0]["content"], page["blocks"][0]["source"]) for page in pages} == {
        ("$$y = \\frac { 7 } { x }$$", "model")
    }
    assert stages.most_in_stages > 1


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (r"\begin{array} { r } { \left [ a + b \right ] ^ { 2 } } \end{array}", r"\left [ a + b \right ] ^ { 2 }"),
        (r"[ \alpha + b ] ^ { 2 }", r"[ a  + b ] ^ { 2 }"),
        (r"[ a + b ] ^ { 2 } + 5", None),
        (r"[ a ] ^ { 2 }", None),
        (r"[ a + b ] ^ { 2", None),
    ],
    ids=["the same symbols", "a misread letter", "an invented term", "a lost term", "cut off"],
)
def test_a_formula_is_the_models_only_with_the_layers_symbols(written, expected):
    layer = Block("formula", BOX, "[a+b]^{2}", source="text_layer")
    (block,) = reconcile(layer, [Block("formula", BOX, written)])
    assert (block.text, block.source) == ((expected, "model") if expected else (layer.text, "text_layer"))


@pytest.mark.parametrize(
    ("written", "expected"),
    [(["Rope", "12.60", "Nails", "3.10"], ["Rope", "12.50", "Nails", "3.10"]), (["Rope", "12.50", "Nails", ""], None)],
    ids=["a misread digit", "a lost value"],
)
def test_a_table_gets_the_models_cells_only_with_the_layers_words(written, expected):
    layer = Block("table", BOX, cells=(Cell("Rope 12.50", 0, 0), Cell("Nails 3.10", 1, 0)), source="text_layer")
    cells = tuple(Cell(each, n // 2, n % 2) for n, each in enumerate(written))
    (block,) = reconcile(layer, [Block("table", BOX, cells=cells)])
    assert [cell.text for cell in block.cells] == (expected or ["Rope 12.50", "Nails 3.10"])


async def test_the_model_reads_only_the_words_that_the_layer_has_wrong():
    data = with_font_map(SOUND, "The total for the harbour is 1250 today", {"1": "7"})
    (page,) = await saying(f"<text>{CENTRE}The totel for the harbor is 1250 today</text>").pages(data, mode="auto")
    assert (page["status"], page["unread"]) == ("ok", [])
    assert [(b["source"], b["content"]) for b in page["blocks"][1:]] == [
        ("model", "The total for the harbour is 1250 today")
    ]
    (page,) = await saying("").pages(data, mode="auto")
    assert (page["status"], len(page["unread"]), "7250" in page["markdown"]) == ("incomplete", 1, False)


async def test_text_in_a_picture_is_read_but_not_a_photo_or_a_charts_guessed_values():
    sign = with_picture(rendered(pdf([text(prose(5, lines=4, words=5), top=80, left=15)], (260, 100))))
    (page,) = await saying(f"<text>{CENTRE}A sign</text><text><loc_1><loc_1><loc_9><loc_9>Invented</text>").pages(
        sign, mode="auto"
    )
    assert [(b["label"], b["source"]) for b in page["blocks"]] == [
        ("text", "text_layer"),
        ("picture", "text_layer"),
        ("text", "model"),
    ]
    assert page["markdown"].endswith("A sign")
    (page,) = await saying(f"<chart>{WHOLE}<fcel>May<fcel>85.5<nl></chart>").pages(sign, mode="auto")
    assert "85.5" not in page["markdown"]
    stages = saying(f"<text>{CENTRE}Invented</text>")
    await stages.pages(with_picture(noise(0, (400, 300))), mode="auto")
    assert stages.generated == 0


async def test_a_scan_says_where_the_model_skipped_its_text():
    scan = saved(rendered(pdf([text(SOUND) + " " + text(SOUND, top=300)])))
    upper = "<loc_40><loc_25><loc_480><loc_90>"
    (page,) = await saying(f"<text>{upper}The first half</text>").pages(scan, mode="auto")
    (unread,) = page["unread"]
    assert (page["status"], unread["top_left_y"], unread["bottom_right_y"]) == (
        "incomplete",
        pytest.approx(1070, abs=15),
        pytest.approx(1235, abs=15),
    )
    (page,) = await saying(f"<text>{WHOLE}Both halves</text>").pages(scan, mode="auto")
    assert (page["status"], page["unread"]) == ("ok", [])


@pytest.mark.parametrize("granularity", ["page", "block", "word"])
async def test_confidence_scores_are_given_where_the_model_read(granularity):
    stages = Scripted(lambda *_: (f"<title>{AT}Café menu</title><text>{AT}Tea, 3.50</text>", 0.95))
    (page,) = await stages.pages(numbered(1), confidence_scores_granularity=granularity)
    scores = page["confidence_scores"]
    assert (scores["average_page_confidence_score"], scores["minimum_page_confidence_score"]) == pytest.approx(
        (0.95, 0.95)
    )
    words = scores.get("word_confidence_scores", [])
    expected = [("Café", 2), ("menu", 7), ("Tea,", 13), ("3.50", 18)] if granularity == "word" else []
    assert [(word["text"], word["start_index"]) for word in words] == expected
    by_block = [
        b.get("confidence_scores", {}).get("minimum_content_confidence_score", math.nan) for b in page["blocks"]
    ]
    assert by_block == pytest.approx([0.95 if granularity == "block" else math.nan] * 2, nan_ok=True)
    (page,) = await stages.pages(numbered(1), mode="auto", confidence_scores_granularity=granularity)
    assert page["confidence_scores"] is None


def strip(is_wide):
    places = [(60 + 2600 * n, 300) if is_wide else (60, 8350 - 2600 * n) for n in range(4)]
    content = "".join(at(x, y, "The ferry leaves the north quay at seven.", 11) for x, y in places)
    return pdf([content], (8420, 595) if is_wide else (595, 8420))


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("as_image", [False, True])
async def test_a_very_long_page_is_read_in_parts_at_its_own_size(is_wide, as_image):
    data = saved(rendered(strip(is_wide))) if as_image else strip(is_wide)
    stages = Scripted(lambda index, info, _: (f"<text>{CENTRE}{min(info.width, info.height)}</text>", 0.99))
    (page,) = await stages.pages(data)
    assert (page["status"], page["markdown"].split()) == ("ok", ["512"] * 4)
    starts = [block["top_left_x" if is_wide else "top_left_y"] for block in page["blocks"]]
    assert starts == pytest.approx([120 + 5200 * n for n in range(4)], abs=25)


def test_a_cut_falls_between_lines_and_small_letters_are_enlarged():
    poster = pdf(["".join(text(prose(n, lines=300), 8, 3300, 100 + 1100 * n) + " " for n in range(2))], (2384, 3370))
    page = PageRef(document(poster), 0, 0)
    parts = PAGES.inspect(page, 144)[1].parts
    assert [part.box[0] > 0.4 for part in parts] == sorted(part.box[0] > 0.4 for part in parts)
    assert 4 < len(parts) < 16 and all(8 * part.scale > 17 for part in parts)
    tiny = pdf([text(prose(0), 1.2, 78, 6)], (60, 84))
    assert PAGES.inspect(PageRef(document(tiny), 0, 0), 144)[1].height > 1200


def test_a_script_without_ascenders_is_not_turned_over():
    """Each letter is a square of strokes that is heavier at its foot, as Korean syllables often are."""
    chance = np.random.default_rng(0)
    ink = np.zeros((1600, 1100), bool)
    for top in range(100, 1500, 34):
        for left in range(100, 1000, 22):
            ink[top : top + 17, left + chance.integers(0, 18, 3)] = True
            ink[top + 17 : top + 20, left + chance.integers(18)] = True
    assert likely_rotations(ink)[0] == 0


async def test_an_upright_page_is_not_turned_over_on_a_guess():
    upside_down = saved(rendered(pdf([text(prose(0, lines=20))])).transpose(Image.Transpose.ROTATE_180))
    (page,) = await Scripted(lambda _, info, retry: (f"<text>{AT}turn {info.rotation}</text>", 0.8)).pages(upside_down)
    assert page["rotation"] == 0


@pytest.mark.parametrize(
    ("step", "loops"),
    [
        (lambda n: f"{n}, ", True),
        (lambda n: f"<fcel>Row {n}<fcel>{2000 - 2 * n}<fcel>0<nl>", True),
        (lambda n: f"<fcel>{n}<fcel>{n * n % 97}<nl>", False),
        (lambda n: f"{n}, " if n < 100 else "", False),
    ],
    ids=["numbers", "rows", "a numbered table", "a hundred numbers"],
)
def test_a_loop_that_counts_is_caught(step, loops):
    start = f"<text>{AT}In 1984 there were "
    tokens = TOKENIZER.encode(start + "".join(map(step, range(1, 150 if loops else 300))))
    kept = loop_start(tokens, TOKENIZER.decode, DOCTAGS)
    assert bool(kept) == loops
    if loops:
        assert len(start) <= len(TOKENIZER.decode(tokens[:kept])) < len(start) + 3 * len(step(1))
