"""The readers of the parsers' output. `tests/golden/dialects.py` recorded what the vendors' and docling's give."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests import parser_outputs as outputs
from triptych.documents.dialects.grammars.boxes import WHOLE_PAGE
from triptych.documents.dialects.grammars.front_matter import rotation_correction
from triptych.documents.dialects.grammars.labelled import read_labelled
from triptych.documents.dialects.grammars.mineru_layout import read_layout
from triptych.documents.dialects.grammars.regions import read_regions
from triptych.documents.dialects.vendors import DIALECTS
from triptych.documents.layout_model.regions import Region
from triptych.text.markdown import block_markdown, join

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/dialects.json").read_text())
OUTPUTS = {
    "lightonocr-2": outputs.MARKDOWN,
    "lightonocr-3": outputs.LIGHTON,
    "deepseek-ocr": outputs.DEEPSEEK,
    "dots-ocr": outputs.DOTS,
    "olmocr": outputs.OLMOCR,
    "chandra": outputs.CHANDRA,
}


def read(dialect, output):
    if dialect == "otsl":
        return read_labelled("table", WHOLE_PAGE, output)
    return DIALECTS[dialect].read(output, outputs.SIZE)


def markdown(blocks):
    return join((block, "[picture]" if block.label == "picture" else block_markdown(block)) for block in blocks)


@pytest.mark.parametrize("dialect", OUTPUTS)
def test_a_page_is_read_as_docling_reads_it(dialect):
    ours = outputs.our_summary(read(dialect, OUTPUTS[dialect]))
    theirs = GOLDEN[dialect]["reading"]
    assert (ours["words"], ours["tables"]) == (theirs["words"], theirs["tables"])
    # docling has no box for a block of several items. It scales DeepSeek's by 1,000, where the vendor has 999.
    for label, *box in theirs["boxes"]:
        labels = [each for each, *our_box in ours["boxes"] if our_box == pytest.approx(box, abs=1)]
        is_deepseeks_formula = dialect == "deepseek-ocr" and labels == ["formula"]
        assert label in labels or is_deepseeks_formula, (label, box)
    if dialect == "chandra":
        assert list(dict.fromkeys(tuple(each[1:]) for each in ours["boxes"])) == list(
            map(tuple, GOLDEN[dialect]["boxes"])
        )


def test_regions_and_otsl_are_read_as_mineru_and_paddlex_read_them():
    regions = read_layout(outputs.MINERU_LAYOUT)
    requests = [DIALECTS["mineru"].request_for(region) for region in regions]
    blocks = read_regions(regions, [outputs.region_output(each.prompt) if each else "" for each in requests])
    ours = []
    for region, block in zip(regions, blocks, strict=True):
        summary = outputs.our_summary([block])
        ours.append([region.name, summary["boxes"][0][1:], summary["words"], next(iter(summary["tables"]), [])])
    assert ours == GOLDEN["mineru"]["regions"]
    assert outputs.our_summary(read("otsl", outputs.OTSL))["tables"] == [GOLDEN["paddleocr-vl"]["cells"]]


@pytest.mark.parametrize(("dialect", "output"), [*OUTPUTS.items(), ("otsl", outputs.OTSL)], ids=[*OUTPUTS, "otsl"])
def test_output_that_is_cut_off_anywhere_keeps_its_words(dialect, output):
    wanted = ("tides", "prices", "Weigh", "frac", "Harbour", "Tonnes", "Leith", "Petrel", "sum", "Wet")
    for end in range(0, len(output), 3):
        text = " ".join(block.all_text for block in read(dialect, output[:end]))
        assert [word for word in wanted if word in output[:end] and word not in text] == [], output[:end]
        assert not re.search(r"bbox|<\|(ref|det)|<[fe]cel>|rowspan|primary_language:", text), output[:end]


@pytest.mark.parametrize(
    ("dialect", "output", "expected"),
    [
        ("chandra", "No tags, and a<b or c>d.", r"No tags, and a\<b or c>d."),
        ("chandra", '<div data-label="Text" data-bbox="x"><p><math>a<b_1 \\& c>d</math> so', r"$a< b_1 \& c>d$ so"),
        ("chandra", "<ol><li>one<ul><li>two</ul><li>three", "1. one\n   - two\n2. three"),
        ("chandra", '<p><input type="checkbox" checked/>Yes <input type="checkbox"/>No</p>', "☑ Yes ☐ No"),
        ("chandra", "<table>loose<tr><td>a<td>b<tr><td>c", "| loose |  |\n| --- | --- |\n| a | b |\n| c |  |"),
        ("chandra", "<div>" * 5000 + "deep", "deep"),
        ("dots-ocr", r'[{"category": "Text", "text": "a "b" \alpha"} {"text": "c"}]', 'a "b" \\alpha\n\nc'),
        (
            "dots-ocr",
            '[{"text": "first", "bbox": [1, 2]}, {"category": "Table", "text": "no table',
            "first\n\nno table",
        ),
        ("dots-ocr", "Only prose.", "Only prose."),
        ("dots-ocr", "[]", ""),
        ("deepseek-ocr", "before\n\ntext[[1, 2, 30, 40]]\n<center>after</center>", "before\n\nafter"),
        ("lightonocr-3", "![text](1,2,30,40) The sen-\n\n![text+](5,6,70,80) tence ends.", "The sentence ends."),
        ("olmocr", "---\nprimary_language: en\nNo closing rule.", "No closing rule."),
        ("markdown", "```markdown\n# A\n\n![x](y.png) \\( z \\)\n```", "# A\n\n[picture]\n\n$z$"),
        ("markdown", "[1]: a reference\n\n    indented\n\n12.", "[1]: a reference\n\nindented\n\n12."),
        ("markdown", "| a |\n|---|\n| b | c \\| d |", "| a |  |\n| --- | --- |\n| b | c \\| d |"),
        ("markdown", "$$x$$ (3)\n\n3. a\n   - b", "$$x \\tag{3}$$\n\n3. a\n   - b"),
        ("markdown", "$$x\n\nThe end.", "$$x The end.$$"),
        ("otsl", "a<lcel>b<nl><ucel><xcel><ecel>c", None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_odd_and_malformed_output(dialect, output, expected):
    blocks = read(dialect, output)
    if expected is None:
        assert [cell.text for cell in blocks[0].cells if cell.text] == ["a", "b", "c"]
    else:
        assert markdown(blocks) == expected


MARKUP = [
    "<table>", "</table>", "<tr>", "<td>", '<td rowspan="99999999" colspan="99999999">', "</td>", "<ul>", "<li>",
    "<pre>", "<math>", "</math>", "<b>", "</div>", '<div data-label="Figure">', "<caption>", "$$", "$", r"\[", r"\(",
    "```", "\n", "\n\n", "|", "\n|---|\n", "- ", "1. ", "# ", "<fcel>", "<lcel>", "<ucel>", "<xcel>", "<nl>",
    "<script>", "&lt;img src=x&gt;",
]  # fmt: skip


@settings(max_examples=120, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*MARKUP, None, None, None]), max_size=25))
def test_any_mix_of_markup_keeps_its_words_and_its_cells_apart(pieces):
    output = "".join(piece or f" word{index}x " for index, piece in enumerate(pieces))
    for dialect in ("markdown", "chandra", "deepseek-ocr", "lightonocr-3", "otsl"):
        blocks = read(dialect, output)
        written = markdown(blocks)
        assert set(re.findall(r"word\d+x", written)) == set(re.findall(r"word\d+x", output)), dialect
        for block in blocks:
            places = [
                (row, column)
                for cell in block.cells
                for row in range(cell.row, cell.row + cell.rows)
                for column in range(cell.column, cell.column + cell.columns)
            ]
            assert len(places) == len(set(places))


@pytest.mark.parametrize("dialect", ["markdown", "chandra"])
def test_what_a_page_says_never_becomes_markup(dialect):
    output = "<script>a</script> <img src=x onerror=b> &lt;iframe&gt; ![c](http://host/d.png 'e') <a href=f>g</a>"
    assert not re.search("<(script|img|iframe|a )", MarkdownIt().render(markdown(read(dialect, output))))


def test_a_formulas_number_and_a_split_paragraph_are_joined():
    regions = [
        Region("text", "text", (0.1, 0.1, 0.4, 0.2)),
        Region("text", "text", (0.5, 0.1, 0.9, 0.2), continues=True),
        Region("display_formula", "formula", (0.2, 0.3, 0.6, 0.4)),
        Region("formula_number", "text", (0.8, 0.33, 0.9, 0.37)),
        Region("formula_number", "text", (0.8, 0.6, 0.9, 0.7)),
        Region("text", "text", (0.1, 0.8, 0.9, 0.9)),
    ]
    blocks = read_regions(regions, ["It goes", "on.", "$$x$$", "(2.1)", "(3)", "[Non-Text]"])
    assert markdown(blocks) == "It goes on.\n\n$$x \\tag{2.1}$$\n\n(3)"


def test_olmocr_says_how_to_rotate_a_page():
    answers = [outputs.FRONT_MATTER.format(*fields) for fields in [(True, 0), (True, 90), (False, 270), (False, 45)]]
    assert [*map(rotation_correction, answers), rotation_correction("Text")] == [0, 0, 3, None, None]
