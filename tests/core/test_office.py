"""Office and web files are read as their users see them, in a child process that follows no link."""

import base64
import html
import io
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date, datetime, time, timedelta

import docx
import pptx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from markdown_it import MarkdownIt
from PIL import Image

from tests.documents import document, numbered
from tests.office import edited, markdown, read, red_png, saved, slides, word_report, workbook, zipped
from tests.pipeline import PAGES
from triptych.documents import office
from triptych.documents.office.number_formats import displayed
from triptych.errors import BadRequest
from triptych.media.pages.source import PageSource
from triptych.settings import Limits
from triptych.types import PageRef

REPORT = word_report()
COMPOUND_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504)
SHEET = "xl/worksheets/sheet1.xml"


def is_red(jpeg):
    red, green, blue = Image.open(io.BytesIO(jpeg)).getpixel((30, 20))
    return red > 240 and max(green, blue) < 15


def with_limits(**limits):
    """It shares the tests' child processes, which are slow to start."""
    source = PageSource(Limits(**limits), 1)
    source.files = PAGES.files
    return source


def test_a_word_file_keeps_its_structure():
    assert markdown(REPORT).split("\n\n") == [
        "# Harbour report",
        "## Traffic",
        "Ferries were **late**, says [the log](https://example.com/log)[1]",
        "### Causes",
        "- Weather\n  - Fog\n- Repairs",
        r"$$\frac{a}{b}$$",
        '<table>\n<tr><th colspan="2">Crossings</th></tr>\n<tr><td>May</td><td>31</td></tr>\n</table>',
        "![img-0-0.jpeg](img-0-0.jpeg)",
        "The flag",
        "[1] Kept by hand.",
    ]
    (page,) = read(REPORT)
    blocks = {block.label: block for block in page.blocks}
    assert page.links == ("https://example.com/log",)
    assert is_red(blocks["picture"].image)
    assert [blocks[label].text for label in ("header", "caption")] == ["Internal", "The flag"]
    assert [block.box[1] for block in page.blocks] + [1] == [0] + [block.box[3] for block in page.blocks]


def word_file(body):
    file = docx.Document()
    for element in list(parse_xml(f"<w:body {nsdecls('w', 'm')}>{body}</w:body>")):
        file.element.body.sectPr.addprevious(element)
    return saved(file)


def test_text_inside_words_wrappers_is_read():
    run = "<w:r><w:t>{}</w:t></w:r>".format
    paragraphs = [
        f"<w:moveFrom>{run('old')}</w:moveFrom><w:moveTo>{run('moved')}</w:moveTo>",
        f"<w:r><w:ruby><w:rt>{run('みなと')}</w:rt><w:rubyBase>{run('港')}</w:rubyBase></w:ruby></w:r>{run('へ')}",
        f"<w:dir>{run('left')}</w:dir><w:bdo>{run('ward')}</w:bdo>",
    ]
    body = "".join(f"<w:p>{each}</w:p>" for each in paragraphs) + f"<w:customXml><w:p>{run('own')}</w:p></w:customXml>"
    assert markdown(word_file(body)).split() == ["moved", "港へ", "leftward", "own"]


def test_no_part_of_a_formula_is_lost():
    run = "<m:r><m:t>{}</m:t></m:r>".format
    base = f"<m:e>{run('C')}</m:e>"
    formulas = {
        f"<m:sPre><m:sub>{run(6)}</m:sub><m:sup>{run(14)}</m:sup>{base}</m:sPre>": "{}_{6}^{14}C",
        f"<m:borderBox>{base}</m:borderBox>": r"\boxed{C}",
        f"<m:phant>{base}</m:phant>": "C",
        f'<m:phant><m:phantPr><m:show m:val="0"/></m:phantPr>{base}</m:phant>': r"\phantom{C}",
        f'<m:acc><m:accPr><m:chr m:val="*"/></m:accPr>{base}</m:acc>': r"\overset{*}{C}",
        f'<m:groupChr><m:groupChrPr><m:chr m:val="→"/></m:groupChrPr>{base}</m:groupChr>': r"\underset{\rightarrow}{C}",
        f"<w:ins>{run('a')}</w:ins><m:r><w:ins><m:t>b</m:t></w:ins></m:r><w:del>{run('c')}</w:del>": "ab",
    }
    (page,) = read(word_file("".join(f"<w:p><m:oMath>{xml}</m:oMath></w:p>" for xml in formulas)))
    assert [block.text for block in page.blocks] == list(formulas.values())
    mathml = "<mfrac><mn>1</mn><mn>2</mn></mfrac><msup><mi>x</mi><mn>2</mn></msup><msqrt><mi>y</mi></msqrt>"
    assert markdown(f"<html>So <math>{mathml}</math>".encode()) == r"So $\frac{1}{2} {x}^{2} \sqrt{y}$"


def test_a_slides_shape_with_a_formula_is_read():
    file = pptx.Presentation()
    file.slides.add_slide(file.slide_layouts[6]).shapes.add_textbox(0, 0, 10**6, 10**6).text = "Area "
    formula = (
        '<a14:m xmlns:a14="http://schemas.microsoft.com/office/drawing/2010/main">'
        f"<m:oMath {nsdecls('m')}><m:r><m:t>ab</m:t></m:r></m:oMath></a14:m>"
    )
    opening = '<mc:AlternateContent xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"><mc:Choice>'

    def as_powerpoint_saves_it(xml):
        text = xml.decode().replace("</a:r>", f"</a:r>{formula}").replace("<p:sp>", f"{opening}<p:sp>")
        return text.replace("</p:sp>", "</p:sp></mc:Choice><mc:Fallback/></mc:AlternateContent>").encode()

    assert markdown(edited(saved(file), "ppt/slides/slide1.xml", as_powerpoint_saves_it)) == "Area $ab$"


def test_each_slide_is_a_page_with_its_shapes_boxes():
    first, hidden, empty = read(slides())
    assert [(block.label, block.text, block.depth) for block in first.blocks] == [
        ("title", "Plans", 0),
        ("list_item", "Dredge", 0),
        ("list_item", "North quay", 1),
        ("footnote", "Mention the cost.", 0),
    ]
    picture, chart = hidden.blocks
    assert picture.box == pytest.approx((0.1, 0.1, 0.5, 0.5)) and is_red(picture.image)
    assert chart.all_text.split() == ["Ships", "May", "31", "June", "28"]
    assert (first.page_info.width, first.page_info.height, empty.status) == (960, 720, "blank")


def test_each_sheet_is_a_page_and_no_value_is_lost():
    rows = [
        ["Day", "Share", "Sum", "Paid"],
        [(date(2025, 3, 1), "mm-dd-yy"), (0.125, "0.0%"), "=B2*2", True],
        [(7, ";;;"), 0.1 + 0.2, 0, (501, "00000")],
    ]
    file = workbook(Costs=rows, Empty=[], Rates=[[1.5]])
    file["Rates"].sheet_state = "hidden"
    costs, empty, rates = read(saved(file))
    assert costs.blocks[0].text == "Costs" and empty.status == "blank"
    assert [cell.text for cell in costs.blocks[1].cells[4:]] == [
        *("2025-03-01", "12.5%", "=B2*2", "TRUE"),
        *("7", "0.3", "0", "00501"),
    ]
    assert rates.blocks[1].all_text == "1.5"


def test_an_empty_row_ends_a_table_only_before_a_new_header():
    rows = [["Port", "Ships"], ["Oslo", 4], [], ["Bergen", 7], [], ["Crew", "Age"], ["Ann", 30]]
    (page,) = read(saved(workbook(A=rows)))
    assert [block.all_text for block in page.blocks[1:]] == ["Port Ships Oslo 4 Bergen 7", "Crew Age Ann 30"]
    assert page.blocks[1].cells[-1].row == 2


def test_lines_above_a_sheets_header_are_not_its_header():
    rows = [["Arrivals"], ["Exported in May"], ["Port", "Ships", "Crew"], ["Oslo", 4, 9], [], ["Bergen", 7, 3]]
    table = "| Port | Ships | Crew |\n| --- | --- | --- |\n| Oslo | 4 | 9 |\n| Bergen | 7 | 3 |"
    assert markdown(saved(workbook(A=rows))) == f"## A\n\nArrivals\n\nExported in May\n\n{table}"
    (page,) = read(saved(workbook(A=[["Port"], ["Oslo", 4, 9]])))
    assert [block.label for block in page.blocks] == ["heading", "table"]


@pytest.mark.parametrize(
    "value, number_format, shown",
    [
        (1234567.891, "#,##0.00", "1,234,567.89"),
        (2.675, "0.00", "2.68"),
        (-1200, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,200.00)"),
        (-3, "0;[Red]0", "-3"),
        (-9.5, "#,##0.00\\ [$€-407]", "-9.50 €"),
        (-5, '_("$"* #,##0.00_)_("$"* \\(#,##0.00\\)_("$"* "-"??_)_(@_)', "$(5.00)"),
        (0, '_(* #,##0_);_(* \\(#,##0\\);_(* "-"??_);_(@_)', "-"),
        (12345, "0.00E+00", "1.23E+04"),
        (2500000, '0.0,,"M"', "2.5M"),
        (1.75, "# ?/?", "1 3/4"),
        (5550123456, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "(555) 012-3456"),
        (12, 'General" kg"', "12 kg"),
        (1e-9, "General", "1E-09"),
        (4111111111111111, "General", "4111111111111111"),
        (datetime(2025, 3, 1, 14, 5), "[$-409]mmm\\ d\\,\\ yyyy\\ h:mm\\ AM/PM;@", "Mar 1, 2025 2:05 PM"),
        (datetime(2025, 3, 1), "dd.mm.yyyy", "01.03.2025"),
        (datetime(2025, 3, 1), 'yyyy"年"m"月"d"日"', "2025年3月1日"),
        (time(0, 4, 7, 500000), "mm:ss.0", "04:07.5"),
        (timedelta(hours=37, minutes=30), "[h]:mm", "37:30"),
    ],
)
def test_a_value_is_written_as_its_format_displays_it(value, number_format, shown):
    assert displayed(value, number_format) == shown


def test_html_and_markdown_give_the_same_blocks():
    picture = f"data:image/png;base64,{base64.b64encode(red_png()).decode()}"
    page = f"""<!DOCTYPE html><title>Site</title><script>alert(1)</script><p>“Before” — the title<h1>Tides</h1>
        <h3>Spring</h3><p>See <a href="https://example.com/a">the <em>new</em> chart</a>, <code>a*b</code> and
        <math alttext="x_1^2"><mi>x</mi></math>.<ol><li>High<ul><li>Noon</ul><li>Low</ol>
        <table><tr><th>Port<th>Metres<tr><td>A|B<td>4</table><pre><code class="language-python">x = 1</code></pre>
        <p><math display="block" alttext="a * b_2"></math><p><img src="{picture}">"""
    text = (
        "“Before” — the title\n\n# Tides\n\n### Spring\n\n"
        "See [the *new* chart](https://example.com/a), `a*b` and $x_1^2$.\n\n1. High\n   - Noon\n2. Low\n\n"
        "| Port | Metres |\n| --- | --- |\n| A\\|B | 4 |\n\n```python\nx = 1\n```\n\n$$a * b_2$$\n\n"
    )
    expected = f"{text}![img-0-0.jpeg](img-0-0.jpeg)"
    assert markdown(page.encode()) == markdown(f"{text}![]({picture})".encode(), "tides.md") == expected
    assert is_red(read(page.encode())[0].blocks[-1].image)
    assert markdown(b"Tide[^a]\n\n[^a]: Twice", "note.md") == "Tide<sup>[1]</sup>\n\n[1] Twice"


@pytest.mark.parametrize(
    "text",
    [
        "Before\n\n> *Said* once\n> twice\n\n> > Inner\n\n> - High\n>   - Noon\n\n- Low\n\nAfter",
        "> ## Note\n\n> ```\n> a\n>\n>   b\n> ```",
    ],
)
def test_a_quotation_keeps_its_marks(text):
    assert markdown(text.replace("once\n", "once  \n").encode(), "a.md") == text


def test_code_keeps_its_lines():
    steps = b"1. Run\n\n   ```\n   cd a\n   ls\n   ```\n\n   > Slowly\n\n   a < b\n2. Stop"
    assert markdown(steps, "a.md") == "1. Run\n\n```\ncd a\nls\n```\n\n> Slowly\n\na < b\n\n2. Stop"
    nested = b"- A\n  - B\n    ```\n    ls\n    ```\n  - C\n  - D"
    assert markdown(nested, "a.md") == "- A\n  - B\n\n```\nls\n```\n\n- C\n- D"
    assert markdown(b"<html><pre>a\n  <b>b</b> <a href=c>c</a></pre>") == "```\na\n  b c\n```"
    page = b"<html><p>a<blockquote hidden>b</blockquote><blockquote>c</blockquote><table><td><blockquote>d</table>"
    assert markdown(page) == "a\n\n> c\n\n| d |\n| --- |"


def test_cells_without_a_row_are_kept():
    page = b"<html><table><th>a<th>b<tr><td>1<td>2</tr><td>3<td>4</table>"
    assert markdown(page) == "| a | b |\n| --- | --- |\n| 1 | 2 |\n| 3 | 4 |"


def test_a_stray_tag_or_quotation_mark_swallows_nothing():
    assert markdown(b"Add a <script> tag\n\nThen go", "a.md") == "Add a \\<script> tag\n\nThen go"
    (page,) = read(b'Item\tCount\n"Big" rope\t1\n"5 inch\t2\nPipe\t3\n', "a.tsv")
    assert [cell.text for cell in page.blocks[0].cells[2:]] == ['"Big" rope', "1", '"5 inch', "2", "Pipe", "3"]
    assert read(saved(workbook(A=[["Quay_x000D_\n4"]])))[0].blocks[1].all_text == "Quay\n4"


def test_what_the_user_typed_stays_text():
    typed = [
        "# not a heading", "- not a list", "1. nor this", "> *stars* _and_ `ticks`", "<img src=x onerror=alert(1)>",
        "![a](http://a.example/b.png)", "[a]: http://a.example", "a | b\n-|-", "&lt; \\* ~~x~~", "```", "---",
    ]  # fmt: skip
    file = docx.Document()
    for text in typed:
        file.add_paragraph(text)
    split = file.add_paragraph("[a]")
    split.add_run("(b)c").bold = True
    split.add_run("d")
    render = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render
    assert render(markdown(saved(file))) == "".join(f"<p>{html.escape(text)}</p>\n" for text in [*typed, "[a](b)cd"])
    cells = render(markdown(saved(workbook(Sheet=[["Head"], *([text] for text in typed)]))))
    assert [text for text in typed if f"<td>{html.escape(text)}</td>".replace("\n", "<br>") not in cells] == []
    assert markdown(b'<html><a href="javascript:alert(1)">Go</a> from $a to b$') == r"Go from \$a to b\$"
    assert markdown(b"[Go](javascript:alert(1))", "a.md") == "Go"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_files_are_read_as_people_save_them(encoding):
    table = "| Café | Price |\n| --- | --- |\n| a; b<br>c | 1,50 € |\n| 007 | 2,00 € |"
    for delimiter, price in ((",", '"{}"'), (";", "{}"), ("\t", "{}")):
        rows = [["Café", "Price"], ['"a; b\r\nc"', price.format("1,50 €")], ["", ""], ["007", price.format("2,00 €")]]
        text = "".join(f"{delimiter.join(row)}\r\n" for row in rows)
        assert markdown(text.encode(encoding), "text/csv") == table
        assert markdown(f"Menu\r\n\r\n{text}".encode(encoding), "MENU.CSV") == f"Menu\n\n{table}"
    assert markdown("# Café\r\n\r\n5 €\r\n".encode(encoding), "a.md") == "# Café\n\n5 €"
    assert markdown('<html><meta charset="utf-8"><h1>Café</h1>5 €'.encode(encoding)) == "# Café\n\n5 €"


def test_a_declared_encoding_is_used():
    assert markdown("Привет".encode("koi8-r"), "text/markdown; charset=KOI8-R") == "Привет"
    assert markdown('<html><meta charset="shift_jis"><p>日本語'.encode("shift_jis")) == "日本語"


def test_the_content_decides_the_format_before_the_name():
    def is_office(data, name):
        return office.is_office(replace(document(data), name=name))

    assert is_office(REPORT, "report.pdf") and is_office(b"BMI,age\n20,30", "people.csv")
    assert not is_office(numbered(1), "a.docx") and not is_office(red_png(), "a.md")
    assert not is_office(b"<html>" + numbered(1), "") and not is_office(b"<html>Sign in", "a.pdf")
    assert office.count_pages(PAGES, document(numbered(2))) == 2
    assert office.read_page(PAGES, PageRef(document(numbered(2)), 0), with_images=False) is None
    assert office.name_of("https://a.example/my%20list.csv?as=x.pdf#top") == "my list.csv"
    assert office.name_of("data:text/csv;charset=utf-8;base64,YQ==", "a.csv") == "text/csv;charset=utf-8"
    assert office.name_of("https://a.example/list.csv", "Prices v1.2") == "list.csv"
    assert office.name_of("data:text/plain;base64,YQ==", "Notes.MD") == "Notes.MD"


def test_nothing_that_a_file_links_to_is_fetched_or_read(tmp_path):
    (tmp_path / "flag.png").write_bytes(red_png())
    (tmp_path / "private.txt").write_text("private words")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        targets = [f"http://127.0.0.1:{server.getsockname()[1]}/flag.png", (tmp_path / "flag.png").as_uri()]
        pages = []
        for target in [*targets, str(tmp_path / "flag.png")]:
            tags = f'<link rel="stylesheet" href="{target}"><p>Text<img src="{target}"><iframe src="{target}">'
            pages += read(f"<html>{tags}".encode()) + read(f"Text ![]({target})".encode(), "a.md")
            external = f'Target="{target}" TargetMode="External"'.encode()
            relations = "word/_rels/document.xml.rels"
            pages += read(edited(REPORT, relations, lambda xml: xml.replace(b'Target="media/image1.png"', external)))  # noqa: B023
        entity = f'<!DOCTYPE d [<!ENTITY e SYSTEM "{(tmp_path / "private.txt").as_uri()}">]><w:document'.encode()
        with_entity = edited(
            REPORT, "word/document.xml", lambda xml: xml.replace(b"<w:document", entity).replace(b"Traffic", b"&e;")
        )
        with pytest.raises(BadRequest, match="damaged") as refusal:
            read(with_entity)
        assert "private words" not in refusal.value.message
        with pytest.raises(BlockingIOError):
            server.accept()
    assert all(page.unread and "picture" not in [block.label for block in page.blocks] for page in pages)


@pytest.mark.parametrize(
    "data, name, cause",
    [
        (COMPOUND_FILE + "EncryptedPackage\0".encode("utf-16-le"), "a.docx", "encrypted"),
        (COMPOUND_FILE + "WordDocument\0".encode("utf-16-le"), "", r"old Word file \(.doc\). Save it as .docx"),
        (COMPOUND_FILE + "Workbook\0".encode("utf-16-le"), "a.xlsx", r"\(.xls\)"),
        (COMPOUND_FILE + "PowerPoint Document\0".encode("utf-16-le"), "", r"\(.ppt\)"),
        (zipped({"mimetype": "application/vnd.oasis.opendocument.text"}), "", r"\(.odt\)"),
        (zipped({"a.txt": "a"}), "", "ZIP archive, but not a DOCX"),
        (REPORT[:-2000], "", "damaged or cut off"),
        (edited(REPORT, "word/document.xml", lambda xml: xml[:-900]), "", "damaged"),
        (edited(saved(workbook(A=[[1]])), SHEET, lambda xml: xml[:-50]), "", "damaged"),
        (b"", "a.docx", "empty"),
        (b"Not found", "a.pptx", "content is something else"),
        ("a,b".encode("utf-16-le"), "a.csv", "Save it as UTF-8"),
        (b'a,b\n1,"2\n3,4\n', "a.csv", "line 2 is not closed"),
    ],
    ids=range(13),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(data, name, cause):
    with pytest.raises(BadRequest, match=cause):
        read(data, name)


def test_files_past_a_limit_are_refused():
    padded = edited(REPORT, "word/document.xml", lambda xml: xml + b" " * 2_000_000)
    with pytest.raises(BadRequest, match=r"limits\.max_unpacked_bytes"):
        read(padded, source=with_limits(max_unpacked_bytes=2_000_000))
    with pytest.raises(BadRequest, match="more than 2 pages"):
        read(slides(), source=with_limits(max_pages=2))
    row = b"<row>" + b"<c><v>1</v></c>" * 1000 + b"</row>"
    crowded = edited(saved(workbook(A=[[1]])), SHEET, lambda xml: xml.replace(b"</row>", b"</row>" + row * 500))
    with pytest.raises(BadRequest, match="more than 500,000 cells"):
        read(crowded)
    with pytest.raises(BadRequest, match=r"took over 0\.01 seconds"):
        read(REPORT, source=PageSource(Limits(decode_seconds=0.01), 1))


def test_a_huge_range_with_few_values_costs_only_those():
    file = workbook(A=[["First"]])
    file["A"]["XFD1048576"] = "Last"
    assert [block.all_text for block in read(saved(file))[0].blocks] == ["A", "First", "Last"]
    merge = b'</sheetData><mergeCells><mergeCell ref="A1:XFD1048576"/></mergeCells>'
    merged = edited(saved(workbook(A=[["Only"]])), SHEET, lambda xml: xml.replace(b"</sheetData>", merge))
    assert read(merged)[0].blocks[1].all_text == "Only"


def test_a_file_is_converted_once_for_all_its_pages(monkeypatch):
    calls = []
    call = PAGES.files.call
    monkeypatch.setattr(PAGES.files, "call", lambda *arguments: calls.append(arguments) or call(*arguments))
    file = document(saved(workbook(One=[[1]], Two=[[2]], Three=[[3]])))
    with ThreadPoolExecutor(3) as threads:
        pages = list(threads.map(lambda index: office.read_page(PAGES, PageRef(file, index), False), range(3)))
    assert [page.blocks[0].text for page in pages] == ["One", "Two", "Three"]
    assert office.count_pages(PAGES, file) == 3 and len(calls) == 1
