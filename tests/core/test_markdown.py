"""Both parsers' output as blocks and as Markdown. markdown-it says what a reader would see."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from triptych.documents.loops import loop_start
from triptych.models.idefics3 import doctags
from triptych.models.nemotron_parse import output as nemotron
from triptych.models.nemotron_parse.tabular import read_tabular
from triptych.text import markdown
from triptych.text.page import Block, Cell

RENDERER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
AT = "<loc_50><loc_100><loc_250><loc_125>"
CELLS = ["12345.6789", "1.50", "007", "a|b"]


def page(blocks):
    return markdown.join((block, markdown.block_markdown(block)) for block in blocks)


def seen(text, tag):
    return [
        html.unescape(inner) for inner in re.findall(rf"(?s)<{tag}(?: [^>]*)?>(.*?)</{tag}>", RENDERER.render(text))
    ]


def parse_block(body, name, corners=("<x_0.1><y_0.2>", "<x_0.5><y_0.25>")):
    return f"{corners[0]}{body}{corners[1]}<class_{name}>\n\n"


DOCTAGS_PAGE = (
    f"<doctag><page_header>{AT}Journal 3</page_header><title>{AT}Tides</title>\n"
    f"<section_header_level_1>{AT}Method</section_header_level_1><text>{AT}If $x_1 > 2$ then go.</text>"
    f"<unordered_list><list_item>{AT}· first</list_item><list_item>{AT}2. second</list_item></unordered_list>"
    f"<formula>{AT}e^{{i \\pi}} + 1 = 0</formula><code>{AT}<_Python_>if a<b and c>d:\n    pass</code>"
    f"<otsl>{AT}<ched>A<ched>B<nl><fcel>1<ecel><nl></otsl><picture>{AT}<photograph></picture>"
    f"<caption>{AT}A boat</caption><page_footer>{AT}7</page_footer></doctag>"
)
NEMOTRON_PAGE = "".join(
    parse_block(*block)
    for block in [
        ("Journal 3", "Page-header"),
        ("# Tides", "Title"),
        ("Method", "Section-header"),
        ("If $x_1 > 2$ then go.<tbc>", "Text"),
        ("• first", "List-item"),
        ("2. second", "List-item"),
        ("\\[e^{i \\pi} + 1 = 0\\]", "Formula"),
        ("```python\nif a<b and c>d:\n    pass\n```", "Code"),
        ("\\begin{tabular}{cc}\n**A** & B \\\\ \\hline\n1 & \\\\\n\\end{tabular}", "Table"),
        ("", "Picture"),
        ("A boat", "Caption"),
        ("7", "Page-footer"),
    ]
)


@pytest.mark.parametrize(
    ("read", "output"), [(doctags.read, DOCTAGS_PAGE), (nemotron.read, NEMOTRON_PAGE)], ids=["doctags", "nemotron"]
)
def test_both_parsers_give_one_page(read, output):
    blocks = read(output)
    labels = "header title heading text list_item list_item formula code table picture caption footer"
    assert [block.label for block in blocks] == labels.split()
    assert {block.box for block in blocks} == {(0.1, 0.2, 0.5, 0.25)}
    assert page(blocks) == (
        "# Tides\n\n## Method\n\nIf $x_1 > 2$ then go.\n\n- first\n2. second\n\n$$e^{i \\pi} + 1 = 0$$\n\n"
        "```python\nif a<b and c>d:\n    pass\n```\n\n| A | B |\n| --- | --- |\n| 1 |  |\n\nA boat"
    )


@pytest.mark.parametrize(
    ("read", "output"), [(doctags.read, DOCTAGS_PAGE), (nemotron.read, NEMOTRON_PAGE)], ids=["doctags", "nemotron"]
)
def test_output_that_is_cut_off_anywhere_keeps_what_it_has(read, output):
    for end in range(len(output)):
        text = page(read(output[:end]))
        for word in ("Tid", "then", "secon", "A bo"):
            assert (word in text) == (word in output[:end])


PIECES = re.findall(r"<[^<>]*>|[^<]+", DOCTAGS_PAGE + NEMOTRON_PAGE)
PIECES += [
    "<lcel>",
    "<ucel>",
    "<xcel>",
    "<loc_999>",
    "<inline>",
    "<chart>",
    "<key_value_region>",
    "<key_1>",
    "</key_1>",
]
PIECES += [AT, "\\multirow{9}{*}{", "\\multicolumn{0}", "{", "<x_7>"]


@given(st.lists(st.sampled_from(PIECES), max_size=30))
def test_any_output_makes_a_page(pieces):
    for read in (doctags.read, nemotron.read):
        blocks = read("".join(pieces))
        assert all(0 <= b.box[0] <= b.box[2] <= 1 and 0 <= b.box[1] <= b.box[3] <= 1 for b in blocks)
        assert "\ufdd1" not in page(blocks)


def item(text):
    return f"<list_item>{AT}{text}</list_item>"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"<unordered_list>{item('a')}<ordered_list>{item('b')}</ordered_list>{item('c')}", "- a\n1. b\n- c"),
        (f"<ordered_list><list_item>{AT}a<unordered_list>{item('b')}</unordered_list></list_item>", "1. a\n- b"),
        (f"<ordered_list>{item('a')}{item('b')}<text>{AT}c</text>{item('(d) e')}", "1. a\n2. b\n\nc\n\n- (d) e"),
        (f"<unordered_list>{item('a')}</ordered_list><picture>{AT}<logo><text>{AT}b<text>{AT}c", "- a\n\nb\n\nc"),
        (f"<otsl>{AT}<ched><ched>b<nl><fcel>1<fcel>", "|  | b |\n| --- | --- |\n| 1 |  |"),
        (f"<otsl>{AT}<caption>{AT}T</caption><fcel>a<nl></otsl>", "| a |\n| --- |\n\nT"),
        (f"<document_index>{AT}<fcel>Intro<fcel>1<nl></document_index>", "| Intro | 1 |\n| --- | --- |"),
        (f"<text>{AT}Use <title> or <form> here</text>", "Use \\<title> or \\<form> here"),
        (f"<code>{AT}<_XML_><title>a</title><p></code>", "```xml\n<title>a</title><p>\n```"),
        (f"<code>{AT}x<caption>{AT}Listing 1</caption></code>", "```\nx\n```\n\nListing 1"),
        (f"<inline>{AT}<text>If</text><formula>x</formula><text>holds</text></inline>", "If $x$ holds"),
        (f"<key_value_region>{AT}<key_0>{AT}Name<link_1></key_0><value_1>{AT}Bo", "Name Bo"),
        (f"<handwritten_text>{AT}a</handwritten_text>stray", "a\n\nstray"),
        (f"<formula>{AT}x % c\ny</formula>", "$$\nx % c\ny\n$$"),
    ],
    ids=range(14),
)
def test_doctags_that_are_nested_or_faulty_lose_no_word(output, expected):
    assert page(doctags.read(f"<doctag>{output}")) == expected


def test_nemotrons_formulas_and_neighbouring_tables_stay_whole():
    table = "\\begin{tabular}{cc}a{ & b \\\\ c & d\\end{tabular}"
    blocks = nemotron.read(parse_block(f"{table} if $x<y$ and `<p>` {table}", "Table"))
    assert [[cell.text for cell in block.cells] or block.text for block in blocks] == [
        ["a{", "b", "c", "d"], "if $x< y$ and `<p>`", ["a{", "b", "c", "d"],
    ]  # fmt: skip


def test_cells_keep_their_characters_and_columns():
    otsl = f"<otsl>{AT}{'<ched>h' * 4}<nl>{''.join(f'<fcel>{cell}' for cell in CELLS)}<nl></otsl>"
    latex = parse_block("\\begin{tabular}{llll}h&h&h&h\\\\" + " & ".join(CELLS) + "\\end{tabular}", "Table")
    assert seen(page(doctags.read(otsl)), "td") == seen(page(nemotron.read(latex)), "td") == CELLS


def test_spans_are_kept_as_html():
    otsl = f"<otsl>{AT}<ched>a<ched>b & <i><lcel><nl><ucel><fcel>1<fcel>2<nl></otsl>"
    latex = "\\begin{tabular}{|l|p{2cm}|c|}\\multirow{2}{*}{a} & \\multicolumn{2}{c}{\\textbf{b \\& <i>}} \\\\ & 1 & 2"
    expected = (
        '<table>\n<tr><th rowspan="2">a</th><th colspan="2">b &amp; &lt;i&gt;</th></tr>\n'
        "<tr><td>1</td><td>2</td></tr>\n</table>"
    )
    assert page(doctags.read(otsl)) == markdown.html_table(read_tabular(latex)) == expected


def test_a_cell_may_hold_lines_formulas_and_an_inner_table():
    latex = "\\begin{tabular}{cc}\\begin{tabular}{@{}c@{}}a\\\\b\\end{tabular} & "
    latex += "\\(x\\_1\\) 5\\% m<sup>2</sup>\\end{tabular}"
    assert [cell.text for cell in read_tabular(latex)] == ["a\nb", "$x\\_1$ 5% m$^{2}$"]


TEXT = (
    st.lists(
        st.sampled_from(
            [
                "<script>",
                "<b",
                "*",
                "_",
                "a",
                "b_c",
                "`",
                "[x](y)",
                "![",
                "&amp;",
                "&",
                "\\",
                "|",
                "~~",
                "#",
                ">",
                " ",
                "$5 ",
            ]
        ),
        min_size=1,
        max_size=8,
    )
    .map(lambda parts: " ".join("".join(parts).split()))
    .filter(bool)
)


@given(TEXT)
def test_a_pages_text_stays_text(text):
    assert seen(page(doctags.read(f"<text>{AT}{text}</text>")), "p") == [text]
    table = page(
        [Block("table", (0, 0, 1, 1), cells=(Cell("h", 0, 0), Cell("h", 0, 1), Cell(text, 1, 0), Cell("z", 1, 1)))]
    )
    assert seen(table, "td") == [text, "z"]


def test_no_tag_or_link_gets_through_a_formula_or_nemotrons_markdown():
    hostile = "<img src=x> [a](b)"
    text = page(doctags.read(f"<text>{AT}${hostile}$</text><formula>{AT}{hostile}</formula>"))
    text += page(nemotron.read(parse_block("<img src=x> x<sup>2</sup>", "Text")))
    assert set(re.findall(r"<(\w+)", RENDERER.render(text))) == {"p", "sup"}


@pytest.mark.parametrize(
    ("start", "unit", "rounds", "loops"),
    [
        ("<otsl>", "<fcel>0<fcel>0<fcel>n/a<nl>", 40, False),
        ("<otsl>", "<fcel>0<fcel>0<fcel>n/a<nl>", 130, True),
        ("<text>", ". ", 70, False),
        ("<text>", "and so ", 90, True),
        ("<doctag>", f"<text>{AT}Again</text>\n", 2, False),
        ("<doctag>", f"<text>{AT}Again</text>\n", 4, True),
    ],
)
def test_a_loop_is_told_from_a_page_that_repeats(start, unit, rounds, loops):
    tokens = list(map(ord, start + unit * rounds))
    kept = loop_start(tokens, lambda ids: "".join(map(chr, ids)), doctags.DOCTAGS)
    assert (kept is not None) == loops
    assert not loops or len(start) < kept <= len(start + unit)
