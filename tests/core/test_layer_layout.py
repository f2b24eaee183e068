"""The structure that the text layer gives: order, headings, lists, tables, formulas and margins."""

import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from benchmarks.pdfs import pdf, prose, text
from tests.documents import at, form, mapped_font, standard_font
from tests.layer import markdown, plan, read

BODY = text(prose(1, lines=5), top=400) + " "
ROWS = [
    ("Item", "Count", "Price"),
    ("Hemp rope", "4", "12345.6789"),
    ("Nails", "007", "1.50"),
    ("Paint a|b", "", "-18.00"),
]
TABLE = """| Item | Count | Price |
| --- | --- | --- |
| Hemp rope | 4 | 12345.6789 |
| Nails | 007 | 1.50 |
| Paint a\\|b |  | -18.00 |"""


def cells(rows, lefts=(65, 205, 305), top=700):
    return [
        at(x, top - 20 * r, value) for r, row in enumerate(rows) for x, value in zip(lefts, row, strict=True) if value
    ]


def line(x0, y0, x1, y1):
    return f"{x0} {y0} m {x1} {y1} l S "


def labels(data):
    return [block["label"] for block in read(data)["blocks"]]


def test_a_nested_list_keeps_its_indents_and_a_link_its_target():
    items = [(72, "Fruit"), (102, "Apples"), (102, "Pears"), (72, "Tools"), (102, "Hammer"), (132, "Claw")]
    content = at(60, 770, "Packing list", 18) + at(60, 740, "Bring these things to the orchard:", 11)
    content += "".join(at(x, 718 - 18 * n, f"\\225  {item}", 11, "F2") for n, (x, item) in enumerate(items))
    content += at(60, 590, "See the map", 11) + at(60, 560, "Run this", 11)
    links = [("https://example.com/a map(1)", 586), ("javascript:alert(1)", 556)]
    annotations = "".join(
        f"<< /Subtype /Link /Rect [58 {y} 162 {y + 15}] /A << /S /URI /URI ({u}) >> >>" for u, y in links
    )
    page = read(pdf([content], page=f"/Annots [{annotations}]", more=[standard_font("Helvetica")]))
    assert page["markdown"] == (
        "# Packing list\n\nBring these things to the orchard:\n\n"
        "- Fruit\n  - Apples\n  - Pears\n- Tools\n  - Hammer\n    - Claw\n\n"
        "[See the map](https://example.com/a%20map%281%29)\n\nRun this"
    )
    assert page["hyperlinks"] == ["https://example.com/a%20map%281%29"]


def test_a_list_under_a_number_is_nested_as_markdown_reads_it():
    content = at(60, 700, "9. Ninth") + at(54, 685, "10. Tenth") + at(90, 670, "- inside") + at(54, 655, "11. Last")
    html = MarkdownIt().render(markdown(pdf([content])))
    assert re.sub(r"\s", "", html).count("<li>Tenth<ul><li>inside</li></ul></li>") == 1


@pytest.mark.parametrize("drawn", ["by column", "by line", "shuffled"])
def test_columns_are_read_one_after_another(drawn):
    left, right = ([line.lower() for line in prose(seed, lines=12, words=5)] for seed in (1, 2))
    pieces = [at(x, 700 - 14 * n, each) for x, lines in ((50, left), (320, right)) for n, each in enumerate(lines)]
    if drawn == "by line":
        pieces = [piece for pair in zip(pieces[:12], pieces[12:], strict=True) for piece in pair]
    elif drawn == "shuffled":
        random.Random(0).shuffle(pieces)
    title = "A title that runs over both of the columns"
    assert (
        markdown(pdf([at(120, 750, title, 20) + "".join(pieces)])).split()
        == f"# {title} {' '.join(left + right)}".split()
    )


@pytest.mark.parametrize("rules", ["none", "grid", "booktabs", "shaded"])
@pytest.mark.parametrize("by_column", [False, True])
def test_a_table_keeps_its_columns_and_its_characters(rules, by_column):
    horizontal = {"grid": range(5), "booktabs": (0, 1, 4)}.get(rules, ())
    graphics = "".join(line(60, 714 - 20 * n, 400, 714 - 20 * n) for n in horizontal)
    if rules == "grid":
        graphics += "".join(line(x, 714, x, 634) for x in (60, 200, 300, 400))
    if rules == "shaded":
        graphics = "0.9 g 60 694 340 20 re f 60 654 340 20 re f 0 g "
    pieces = cells(ROWS)
    if by_column:
        pieces.sort(key=lambda piece: int(piece.split()[4]))
    assert markdown(pdf([graphics + "".join(pieces) + BODY])).startswith(f"{TABLE}\n\n")


def test_a_wrapped_cell_stays_in_its_row():
    rows = [ROWS[0], ("Rope of the kind that", "4", "12.50"), ("sailors use", "", ""), ROWS[2]]
    assert "| Rope of the kind that sailors use | 4 | 12.50 |\n| Nails" in markdown(pdf(["".join(cells(rows))]))


def test_cells_span_where_a_grid_has_no_rule():
    rules = "".join(line(x0, y, 400, y) for x0, y in ((60, 714), (200, 694), (60, 674), (60, 654)))
    rules += "".join(line(x, top, x, 654) for x, top in ((60, 714), (200, 714), (300, 694), (400, 714)))
    words = (
        at(65, 690, "Site")
        + at(280, 700, "Rainfall")
        + "".join(cells([("", "May", "June"), ("Quay", "3", "4")], top=680))
    )
    assert markdown(pdf([rules + words])).splitlines()[1:-1] == [
        '<tr><th rowspan="2">Site</th><th colspan="2">Rainfall</th></tr>',
        "<tr><td>May</td><td>June</td></tr>",
        "<tr><td>Quay</td><td>3</td><td>4</td></tr>",
    ]


def test_tags_give_a_heading_its_level_and_a_table_its_cells():
    pieces = [at(60, 750, "Plain heading"), at(60, 700, "a"), at(67, 700, "b"), at(60, 686, "1"), at(67, 686, "2")]
    content = "".join(f"/P << /MCID {n} >> BDC {piece} EMC " for n, piece in enumerate(pieces))
    tree = [("H4", 4, "0"), ("Table", 4, "[7 0 R 8 0 R]"), ("TR", 6, "[9 0 R 10 0 R]"), ("TR", 6, "[11 0 R 12 0 R]")]
    tree += [("TD", 7 + n // 2, str(n + 1)) for n in range(4)]
    root = "<< /Type /StructTreeRoot /K [5 0 R 6 0 R] /ParentTree << /Nums [0 [5 0 R 9 0 R 10 0 R 11 0 R 12 0 R]] >> >>"
    more = [root, *(f"<< /S /{role} /P {parent} 0 R /Pg 13 0 R /K {kids} >>" for role, parent, kids in tree)]
    data = pdf(
        [content], page="/StructParents 0", catalog="/StructTreeRoot 4 0 R /MarkInfo << /Marked true >>", more=more
    )
    assert markdown(data) == "#### Plain heading\n\n| a | b |\n| --- | --- |\n| 1 | 2 |"


def test_code_keeps_its_indents_and_blank_lines():
    code = ["def area(r):", "    # in square metres", "", "    return 3.14 * r * r"]
    content = "".join(
        at(60 + 7.2 * (len(c) - len(c.lstrip())), 700 - 14 * n, c.strip(), font="F2") for n, c in enumerate(code)
    )
    assert markdown(pdf([content + BODY], more=[standard_font("Courier")])).startswith(
        "```\n" + "\n".join(code) + "\n```"
    )


def test_a_chart_is_a_picture_with_its_labels_and_a_caption():
    bars = "".join(f"{100 + 40 * n} 500 25 {height} re f " for n, height in enumerate((40, 90, 60)))
    content = bars + line(90, 500, 230, 500) + at(145, 594, "37", 9) + at(90, 470, "Figure 2: Boats by month.")
    page = read(pdf([content + BODY]))
    assert page["markdown"].startswith("![img-0-0.jpeg](img-0-0.jpeg)\n\n37\n\nFigure 2: Boats by month.")
    assert labels(pdf([content + BODY]))[:3] == ["picture", "text", "caption"]


def test_headers_and_footers_are_left_out_but_never_an_invoices_number():
    pages = [
        at(60, 800, "Harbour notes", 9) + at(400, 800, "Invoice 20417", 9) + BODY + at(295, 40, n + 1, 9)
        for n in range(2)
    ]
    first, second = (read(pdf(pages), index) for index in range(2))
    assert first["markdown"].startswith("Invoice 20417\n\n") and "Harbour notes" not in first["markdown"]
    assert [(b["label"], b["content"]) for b in second["blocks"] if b["label"] != "text"] == [
        ("header", "Harbour notes"), ("header", "Invoice 20417"), ("footer", "2"),
    ]  # fmt: skip
    alone = (
        at(60, 800, "Invoice no.", 9) + at(200, 800, "417", 9) + BODY + at(60, 40, "Total", 9) + at(400, 40, "95", 9)
    )
    assert re.fullmatch(r"(?s)Invoice no. 417\n.*\nTotal 95", markdown(pdf([alone])))


def test_broken_words_are_mended_and_compounds_are_not():
    lines = [
        "The boats wait at the har-",
        "bour for a high inspec-",
        "tion, and for well-",
        "known guests of the harbour, 1990-",
        "1995.",
    ]
    assert " ".join(markdown(pdf([text(lines)])).split()) == (
        "The boats wait at the harbour for a high inspection, and for well-known guests of the harbour, 1990-1995."
    )


def test_ligatures_fractions_and_scripts():
    font = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding << /Differences [1 /fi /onehalf] >> >>"
    content = "BT /F2 12 Tf 60 700 Td (The \\001eld is 2\\002 km) Tj /F2 8 Tf 4 Ts (2) Tj /F2 12 Tf 0 Ts ( of H) Tj "
    content += "/F2 8 Tf -2 Ts (2) Tj /F2 12 Tf 0 Ts (O.) Tj ET"
    assert markdown(pdf([content], more=[font])) == "The field is 2½ km<sup>2</sup> of H<sub>2</sub>O."


def test_right_to_left_text_is_in_the_order_of_reading():
    hebrew = mapped_font(dict(zip("abcdef", "שלוםעת", strict=True)))
    # From the left, a viewer shows the second word, the number, and the first word, each word from its last letter.
    assert markdown(pdf([at(300, 700, "fe 12.5 dcba", font="F2")], more=hebrew)) == "שלום 12.5 עת"


def test_chinese_lines_join_without_a_space():
    chinese = mapped_font(dict(zip("MWm", "春天的", strict=True)))
    assert markdown(pdf([at(60, 700, "MW", font="F2") + at(60, 686, "m", font="F2")], more=chinese)) == "春天的"


def test_a_formula_is_latex_and_only_a_stacked_one_needs_the_model():
    italic = [standard_font("Times-Italic")]
    simple = at(250, 700, "a", font="F2") + at(256, 705, "2", 8) + at(263, 700, "+ 8 = 12") + at(500, 700, "\\(3\\)")
    stacked = at(250, 600, "y", font="F2") + at(259, 600, "=") + at(272, 608, "1") + at(272.5, 592, "x", font="F2")
    data = pdf([simple + stacked + "270 603 11 0.5 re f " + BODY], more=italic)
    assert markdown(data).startswith("$$a^{2}+8=12 \\tag{3}$$\n\n$$y=\\frac{1}{x}$$\n\n")
    assert {index: crop.kind for index, crop in plan(data).crops.items()} == {1: "formula"}


def test_a_forms_visible_entry_stands_where_its_field_is():
    assert markdown(form()) == "Name\n\nAlice"


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("unit", [1, 10])
def test_neither_rotation_nor_the_unit_changes_the_text(rotate, unit):
    content = f"{1 / unit} 0 0 {1 / unit} 0 0 cm " + "".join(cells(ROWS))
    page = read(pdf([content], (600 // unit, 840 // unit), page=f"/Rotate {rotate} /UserUnit {unit}"))
    assert (page["markdown"], page["rotation"]) == (TABLE, -rotate % 360)
    assert (page["dimensions"]["dpi"], sorted(page["dimensions"].values())[1:]) == (144, [1200, 1680])
    left, top = {0: (130, 263), 90: (1275, 130), 180: (461, 1275), 270: (263, 461)}[rotate]
    block = page["blocks"][0]
    assert (block["top_left_x"], block["top_left_y"]) == pytest.approx((left, top), abs=6)


def test_the_pages_own_text_is_never_markup():
    words = "<b>1*2*3</b> [a]\\(b\\) US$5/A$ _d_"
    html = MarkdownIt().render(markdown(pdf([at(60, 700, f"# {words}") + BODY])))
    assert html.startswith("<p># &lt;b&gt;1*2*3&lt;/b&gt; [a](b) US$5/A$ _d_</p>")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.tuples(st.integers(0, 4), st.integers(0, 30)), st.integers(1000, 99999), min_size=1),
    st.randoms(),
)
def test_wherever_numbers_stand_each_is_in_the_markdown_once(numbers, chance):
    pieces = [
        at(60 + 100 * x + chance.randrange(40), 720 - 19 * y + chance.randrange(5), n) for (x, y), n in numbers.items()
    ]
    rules = [line(50, 735 - 19 * y, 560, 735 - 19 * y) for y in chance.sample(range(31), chance.randrange(8))]
    rules += [line(55 + 100 * x, 740, 55 + 100 * x, 130) for x in chance.sample(range(6), chance.randrange(5))]
    found = re.findall(r"\d{4,}", markdown(pdf(["".join(rules + pieces)])))
    assert sorted(map(int, found)) == sorted(numbers.values())


@pytest.mark.parametrize(
    "row",
    [("Invoice 10021 of 02.03.2024", "Page 1 of 1"), ("Carried forward 7,431.18", "Page 2"), ("Total USD", "950")],
    ids=["a number and a date", "an amount", "a total"],
)
@pytest.mark.parametrize("y", [800, 40])
def test_a_value_beside_the_page_number_stays_in_the_text(row, y):
    data = pdf([BODY, at(60, y, row[0], 9) + at(480, y, row[1], 9) + BODY])
    assert (" ".join(row) if row[1].isdigit() else row[0]) in markdown(data, 1)


def test_a_minus_sign_is_no_bullet():
    html = MarkdownIt().render(markdown(pdf([at(60, 700, "- 1,250.00") + at(60, 660, "+ 5 degrees") + BODY])))
    assert html.startswith("<p>- 1,250.00</p>\n<p>+ 5 degrees</p>")


def test_struck_out_text_and_drawn_check_boxes_keep_their_meaning():
    boxes = "60 659 10 10 re S 140 659 10 10 re S 142 661 m 148 667 l 148 661 m 142 667 l S "
    content = (
        at(60, 700, "Price 49.99 29.99")
        + line(90.5, 703.5, 121, 703.5)
        + boxes
        + at(75, 660, "Yes")
        + at(155, 660, "No")
    )
    assert markdown(pdf([content + BODY])).startswith("Price ~~49.99~~ 29.99\n\n[ ] Yes [x] No\n\n")


def test_contents_with_leaders_keep_their_lines():
    entries = [f"{title} {'.' * 60} {page}" for title, page in (("Boats", 1), ("Fares", 15))]
    assert markdown(pdf([text(entries) + " " + BODY])).startswith("Boats … 1\n\nFares … 15\n\n")


def test_a_spreadsheets_numbers_stand_under_their_headings():
    rows = [("Rope", "1234567.89", "ok"), ("Pens", "12", "late"), ("Ink", "7", "ok"), ("Tar", "", "none left")]
    content = at(60, 700, "Item") + at(150, 700, "Cost") + at(224, 700, "Note")
    for n, (item, cost, note) in enumerate(rows, start=1):
        width = 6.672 * sum(map(str.isdigit, cost)) + 3.336 * cost.count(".")
        content += at(60, 700 - 14 * n, item) + at(221 - width, 700 - 14 * n, cost) + at(224, 700 - 14 * n, note)
    assert markdown(pdf([content])).splitlines()[2:] == [f"| {' | '.join(row)} |" for row in rows]


def test_letters_that_are_drawn_as_shapes_go_to_the_model():
    shapes = "".join(f"{x} 700 m {x + 3} {709 - x % 3} l {x + 6} 700 l S " for x in range(100, 164, 8))
    data = pdf([at(60, 700, "Total:") + shapes + BODY])
    assert ([crop.kind for crop in plan(data).crops.values()], read(data)["status"]) == (["text"], "incomplete")
