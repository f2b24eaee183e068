"""Pages made into one document: headings, joined blocks, chunks and citations."""

import random
import re
from collections import Counter
from dataclasses import replace

import pypdf
import pypdfium2
import pytest
from markdown_it import MarkdownIt

from benchmarks.pdfs import pdf, prose, text
from tests.documents import at, ruled_table, standard_font
from tests.scripted_parser import saying
from triptych.documents.whole.chunks import chunks, count_tokens
from triptych.documents.whole.citations import cite
from triptych.documents.whole.document import WholeDocument
from triptych.documents.whole.records import PageSpool, to_record
from triptych.text.page import Block, Bookmark, Cell, HeadingFont, Page
from triptych.types import PageInfo

TOP = (0.1, 0.1, 0.9, 0.3)
BOTTOM = (0.1, 0.7, 0.9, 0.9)
LONG = "The survey covered each of the harbours along the northern coast and then turned to the"
HEADER = ["Item", "Count"]


def document(*pages, **fields):
    info = PageInfo(1000, 1000, 144)
    return WholeDocument([Page(index, "ok", info, tuple(blocks), **fields) for index, blocks in enumerate(pages)])


def heading(words, size=12, level=2, **font):
    return Block("heading", TOP, words, "#" * level, font=HeadingFont(size, True, **font) if size else None)


def table(box, *rows, **fields):
    cells = (Cell(words, row, column) for row, each in enumerate(rows) for column, words in enumerate(each))
    return Block("table", box, cells=tuple(cells), **fields)


@pytest.mark.parametrize(
    ("headings", "levels"),
    [
        ([("Report", 24), ("Aims", 16), ("Scope", 13), ("Method", 16)], [1, 2, 3, 2]),
        ([("Aims", 16), ("Scope", 13), ("Method", 16)], [1, 2, 1]),
        ([("Report", 24), ("Abstract",), ("1 Aims",), ("1.1 Scope",), ("1.1.1 A",), ("Notes",)], [1, 2, 2, 3, 4, 2]),
        ([("I. Aims",), ("A. Scope",), ("1. Ports",), ("B. Limits",), ("II. Method",)], [1, 2, 3, 2, 1]),
        ([("Chapter 1", 20), ("1.1 Scope",), ("Appendix A", 20), ("A.1 Data",)], [1, 2, 1, 2]),
        # A model gives levels, but no fonts.
        ([("Report", 0, 1), ("1 Aims", 0), ("1.1 Scope", 0), ("2 Method", 0)], [1, 2, 3, 2]),
    ],
)  # fmt: skip
def test_levels_follow_numbers_and_then_fonts(headings, levels):
    whole = document(*([heading(*each)] for each in headings))
    assert [entry["level"] for entry in whole.outline()] == levels


def test_bookmarks_come_before_numbers_and_make_a_heading_of_plain_text():
    marks = (Bookmark("Aims", 1), Bookmark("2  SCOPE", 2), Bookmark("Plain words", 3), Bookmark("Not there", 1))
    whole = document([heading("1 Aims"), heading("2 Scope"), Block("text", TOP, "Plain words")], bookmarks=marks)
    assert whole.write()[0] == "# 1 Aims\n\n## 2 Scope\n\n### Plain words"


def test_an_office_files_levels_and_pages_stay_as_they_are():
    pages = [heading("1 Aims", 0, 3), table(BOTTOM, HEADER, ["a", "1"])], [table(TOP, HEADER, ["b", "2"])]
    markdown, _ = document(*pages, is_whole=True).write()
    assert (markdown.startswith("### 1 Aims"), markdown.count("Item")) == (True, 2)


@pytest.mark.parametrize(
    ("last", "first", "joined"),
    [
        (LONG, "southern ones.", f"{LONG} southern ones."),
        (LONG, "Baltic.", f"{LONG} Baltic."),
        (f"{LONG} sou-", "thern ones.", f"{LONG} southern ones."),
        (f"{LONG} south.", "iPhones were not used.", None),
        ("Signed by Mara", "The next letter begins here.", None),
    ],
)
def test_a_sentence_goes_on_past_a_footnote_and_the_margins(last, first, joined):
    before = [Block("text", BOTTOM, last), Block("footnote", BOTTOM, "A note."), Block("footer", BOTTOM, "1")]
    markdown, _ = document(before, [Block("header", TOP, "Report"), Block("text", TOP, first)]).write()
    assert markdown.split("\n\n") == ([joined, "A note."] if joined else [last, "A note.", first])


def test_a_list_keeps_its_depths_on_the_next_page():
    def item(words, left, depth=0):
        return Block("list_item", (left, 0.8, 0.9, 0.9), words, "-", depth=depth)

    markdown, _ = document([item("A.", 0.1), item("B.", 0.14, 1)], [item("C.", 0.14), item("D.", 0.1)]).write()
    assert markdown == "- A.\n  - B.\n  - C.\n- D."


@pytest.mark.parametrize(
    ("box", "following", "tables"),
    [
        (BOTTOM, [table(TOP, ["b", "2"])], [["Item", "a", "b"]]),
        (BOTTOM, [table(TOP, HEADER, ["b", "2"])], [["Item", "a", "b"]]),
        (TOP, [Block("caption", TOP, "Table 1 (continued)"), table(TOP, HEADER, ["b", "2"])], [["Item", "a", "b"]]),
        (TOP, [table(TOP, HEADER, ["b", "2"])], [["Item", "a"], ["Item", "b"]]),
        (BOTTOM, [table(TOP, ["Site", "Cost"], ["b", "2"])], [["Item", "a"], ["Site", "b"]]),
        (BOTTOM, [table(TOP, ["b", "2", "3"])], [["Item", "a"], ["b"]]),
        (BOTTOM, [Block("caption", TOP, "Table 2."), table(TOP, HEADER, ["b", "2"])], [["Item", "a"], ["Item", "b"]]),
    ],
)
def test_a_table_is_joined_only_to_its_own_rest(box, following, tables):
    elements = document([table(box, HEADER, ["a", "1"])], following).elements()
    assert [[c.text for c in each.block.cells if not c.column] for each in elements if each.block.cells] == tables


def test_a_caption_stays_with_its_figure_even_on_the_next_page():
    before = [Block("text", TOP, "Some words stand here."), Block("picture", BOTTOM, mark="img-0-0.jpeg")]
    whole = document(before, [Block("caption", TOP, "Figure 1: Ports"), Block("text", BOTTOM, "More.")])
    assert [(figure["id"], figure["caption"]) for figure in whole.write()[1]] == [("img-0-0.jpeg", "Figure 1: Ports")]
    texts = [chunk["text"] for chunk in chunks(whole.elements(), 26)]
    assert texts[:2] == ["Some words stand here.", "![img-0-0.jpeg](img-0-0.jpeg)\n\nFigure 1: Ports"]


def test_a_spool_gives_its_pages_back_in_order():
    blocks = (heading("Ä\n\u2028", is_italic=True), table(TOP, HEADER))
    pages = [Page(index, "ok", PageInfo(9, 9, 72), blocks, bookmarks=(Bookmark("a", 1),)) for index in range(600)]
    spool = PageSpool()
    for page in reversed(pages):
        spool.add(page.index, to_record(page))
    assert list(spool) == list(spool) == pages


def random_pages(chance):
    """Each word is unique. Those of a table's header begin with `h`, and the others with `w`."""
    numbers = iter(range(10**6))

    def words(most, letter="w"):
        return " ".join(
            f"{letter}{next(numbers)}{chance.choice(['', '', '.'])}" for _ in range(chance.randint(1, most))
        )

    def block(box):
        label = chance.choice(["text", "text", "heading", "list_item", "code", "table", "table", "caption", "footnote"])
        if label == "table":
            rows = [[words(chance.choice([1, 1, 9])), str(row)] for row in range(chance.randint(0, 12))]
            made = table(box, *([[words(1, "h"), "Count"]] if chance.random() < 0.6 or not rows else []), *rows)
            if len(rows) > 3 and chance.random() < 0.3:
                cells = [replace(c, rows=2) if (c.row, c.column) == (2, 0) else c for c in made.cells]
                return replace(made, cells=tuple(c for c in cells if (c.row, c.column) != (3, 0)))
            return made
        mark = {"heading": "#" * chance.randint(1, 3), "list_item": "-"}.get(label, "")
        return Block(label, box, words(4 if label == "heading" else 60), mark)

    return [[block((0.1, row / 5, 0.9, (row + 1) / 5)) for row in range(5)] for _ in range(4)]


@pytest.mark.parametrize("max_tokens", [16, 40, 150, 2000])
def test_chunks_cover_a_document_once_within_their_budget_and_their_boxes(max_tokens):
    for seed in range(25):
        pages = random_pages(random.Random(seed))
        word = re.compile(r"[wh]\d+")
        homes = {
            each: (index, round(block.box[1] * 1000))
            for index, blocks in enumerate(pages)
            for block in blocks
            for each in word.findall(block.all_text)
        }
        whole = document(*pages)
        found = []
        for chunk in chunks(whole.elements(), max_tokens):
            assert 0 < count_tokens(chunk["text"]) == chunk["tokens"] <= max_tokens, seed
            boxes = {(box["page"], box["top_left_y"]) for box in chunk["boxes"]}
            assert {homes[each] for each in word.findall(chunk["text"])} <= boxes, seed
            assert chunk["pages"] == sorted({page for page, _ in boxes})
            found += word.findall(chunk["text"])
        assert list(dict.fromkeys(found)) == word.findall(whole.write()[0]), seed
        assert set(found) == set(homes), seed
        first_rows = {
            each for e in whole.elements() for c in e.block.cells if not c.row for each in word.findall(c.text)
        }
        assert {each for each, count in Counter(found).items() if count > 1} <= first_rows, seed


def report():
    """Three pages, with a paragraph and a table that go on from one to the next."""
    rows = [[f"Part{number}", str(number * 7)] for number in range(44)]
    first = at(60, 780, "Harbour report", 24, "F2") + at(60, 740, "Aims", 16, "F2") + text(prose(0, 42), top=715)
    second = text(["and so it ends."]) + " " + at(60, 740, "Stock", 13, "F2") + ruled_table([HEADER, *rows[:32]], 720)
    third = ruled_table(rows[32:], 790) + at(60, 500, "Method", 16, "F2") + text(prose(1, 5), top=475)
    return pdf([first, second, third], more=[standard_font("Helvetica-Bold")])


async def test_a_pdfs_chunks_have_their_headings_and_boxes_that_hold_their_words():
    reply = await saying("").reply(report(), mode="text", include_document=True, chunking={"max_tokens": 120})
    outline = [(entry["level"], entry["text"], entry["page"]) for entry in reply["document"]["outline"]]
    assert outline == [(1, "Harbour report", 0), (2, "Aims", 0), (3, "Stock", 1), (2, "Method", 2)]
    html = MarkdownIt("gfm-like", {"linkify": False}).render(reply["document"]["markdown"])
    assert (html.count("<table>"), html.count("<tr>"), html.count("<p>")) == (1, 45, 2)
    stock = [chunk for chunk in reply["chunks"] if "Part" in chunk["text"]]
    assert len(stock) > 2
    assert all("| Item | Count |" in c["text"] and c["headings"] == ["Harbour report", "Aims", "Stock"] for c in stock)

    with pypdfium2.PdfDocument(report()) as reference:
        for chunk in reply["chunks"]:
            inside = ""
            for box in chunk["boxes"]:
                page, left, top, right, bottom = box.values()
                bounds = left / 2, 842 - bottom / 2, right / 2, 842 - top / 2
                inside += " " + reference[page].get_textpage().get_text_bounded(*bounds)
            assert not Counter(re.findall(r"\w+", chunk["text"])) - Counter(re.findall(r"\w+", inside))


@pytest.mark.parametrize("mode", ["text", "model"])
async def test_a_pdfs_bookmarks_set_its_levels(mode, tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf([at(60, 780, "Aims", 18) + text(prose(0, 9), top=750)] * 2))
    writer = pypdf.PdfWriter(clone_from=tmp_path / "a.pdf")
    writer.add_outline_item(title="Aims", page_number=1, parent=writer.add_outline_item(title="Aims", page_number=0))
    writer.write(tmp_path / "b.pdf")
    model = saying("<section_header_level_1><loc_50><loc_20><loc_99><loc_40>Aims</section_header_level_1>")
    reply = await model.reply((tmp_path / "b.pdf").read_bytes(), mode=mode, include_document=True)
    assert [entry["level"] for entry in reply["document"]["outline"]] == [1, 2]


@pytest.mark.parametrize(
    ("value", "pages"),
    [
        ("okendi & SONS", [0]), ("a_b", [0]), ("2025-03-04", [0]), ("Oxmoor, 12 Pier Road", [0]),
        ("the southern", [0, 1]), (1234.5, [1]), (-20, [1]), ("1.234,50", [1]),
        ("north", []), (234, []), ("234", []), (1234, []), ("2025-03-05", []),
    ],
)  # fmt: skip
def test_a_value_is_cited_where_it_stands_and_flagged_if_it_does_not(value, pages):
    first = [
        Block("text", TOP, "Okendi & Sons, a\\_b, 4 March 2025\nOxmoor\n12 Pier Road"),
        Block("text", BOTTOM, LONG),
    ]
    second = [Block("text", TOP, "southern ones."), table(BOTTOM, ["Total", "1.234,50 €"], ["Discount", "-20"])]
    (entry,) = cite({"a/b": [value, None, True]}, document(first, second).elements())
    assert (entry["path"], entry["found"], entry["pages"], len(entry["boxes"])) == (
        "/a~1b/0",
        bool(pages),
        pages,
        len(pages),
    )


def test_of_several_places_the_one_with_the_keys_words_is_cited():
    whole = document([Block("text", TOP, "40 bolts."), Block("text", BOTTOM, "Total due: 40")])
    assert cite({"totalDue": 40}, whole.elements())[0]["boxes"][0]["top_left_y"] == 700


def test_a_long_heading_is_not_repeated_whole_in_each_chunk():
    found = list(chunks(document([heading("[" * 20_000)], is_whole=True).elements(), 512))
    assert {len(chunk["headings"][0]) for chunk in found} == {1000}


def test_quoted_blocks_keep_within_a_chunks_budget():
    blocks = [Block(label, TOP, "a b\n" * 30 + "c", quote_depth=2) for label in ("text", "code")]
    found = list(chunks(document(blocks, is_whole=True).elements(), 20))
    assert max(count_tokens(chunk["text"]) for chunk in found) <= 20
    assert re.findall(r"\w", "".join(chunk["text"] for chunk in found)) == ["a", "b"] * 30 + ["c"] + ["a", "b"] * 30 + [
        "c"
    ]
