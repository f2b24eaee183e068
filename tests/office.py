"""Office and web files that the tests make themselves, and their pages as /v1/ocr gives them."""

import io
import zipfile
from dataclasses import replace

import docx
import openpyxl
import pptx
from docx.enum.style import WD_STYLE_TYPE
from docx.opc.constants import CONTENT_TYPE, RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from pptx.util import Inches

from tests.documents import document
from tests.pipeline import PAGES
from triptych.documents import office
from triptych.documents.writer import PageWriter, WriterOptions
from triptych.types import PageRef


def read(data, name="", source=PAGES):
    file = replace(document(data), name=name)
    count = office.count_pages(source, file)
    return [office.read_page(source, PageRef(file, index), with_images=True) for index in range(count)]


def markdown(data, name=""):
    return "\n\n".join(PageWriter(WriterOptions()).write(page)["markdown"] for page in read(data, name))


def saved(file):
    buffer = io.BytesIO()
    file.save(buffer)
    return buffer.getvalue()


def red_png():
    buffer = io.BytesIO()
    Image.new("RGB", (60, 40), "red").save(buffer, "PNG")
    return buffer.getvalue()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content, zipfile.ZIP_STORED if name == "mimetype" else None)
    return buffer.getvalue()


def edited(data, name, change):
    """The archive, with `change` applied to one member's bytes."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    return zipped({each: archive.read(each) for each in archive.namelist()} | {name: change(archive.read(name))})


def word_report():
    file = docx.Document()
    file.sections[0].header.paragraphs[0].text = "Internal"
    file.add_heading("Harbour report", 0)
    file.add_heading("Traffic", 1)
    paragraph = file.add_paragraph("Ferries were ")
    paragraph.add_run("late").bold = True
    paragraph.add_run(", says ")
    link = file.part.relate_to("https://example.com/log", RELATIONSHIP_TYPE.HYPERLINK, is_external=True)
    for xml in (
        f'<w:hyperlink {nsdecls("w", "r")} r:id="{link}"><w:r><w:t>the log</w:t></w:r></w:hyperlink>',
        f'<w:r {nsdecls("w")}><w:footnoteReference w:id="7"/></w:r>',
    ):
        paragraph._p.append(parse_xml(xml))
    note = '<w:footnote w:id="7"><w:p><w:r><w:footnoteRef/></w:r><w:r><w:t>Kept by hand.</w:t></w:r></w:p></w:footnote>'
    notes = f"<w:footnotes {nsdecls('w')}>{note}</w:footnotes>".encode()
    part = Part(PackURI("/word/footnotes.xml"), CONTENT_TYPE.WML_FOOTNOTES, notes, file.part.package)
    file.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)
    style = file.styles.add_style("Heading 2 in blue", WD_STYLE_TYPE.PARAGRAPH)
    style.base_style = file.styles["Heading 2"]
    file.add_paragraph("Causes", style)
    for text, style in (("Weather", "List Bullet"), ("Fog", "List Bullet 2"), ("Repairs", "List Bullet")):
        file.add_paragraph(text, style)
    fraction = "<m:f><m:num><m:r><m:t>a</m:t></m:r></m:num><m:den><m:r><m:t>b</m:t></m:r></m:den></m:f>"
    file.add_paragraph()._p.append(parse_xml(f"<m:oMath {nsdecls('m')}>{fraction}</m:oMath>"))
    table = file.add_table(2, 2)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Crossings"
    table.cell(1, 0).text = "May"
    table.cell(1, 1).text = "31"
    file.add_picture(io.BytesIO(red_png()))
    file.add_paragraph("The flag", "Caption")
    return saved(file)


def slides():
    file = pptx.Presentation()
    first = file.slides.add_slide(file.slide_layouts[1])
    first.shapes.title.text = "Plans"
    body = first.placeholders[1].text_frame
    body.text = "Dredge"
    nested = body.add_paragraph()
    nested.text = "North quay"
    nested.level = 1
    first.notes_slide.notes_text_frame.text = "Mention the cost."
    second = file.slides.add_slide(file.slide_layouts[6])
    second.element.set("show", "0")
    second.shapes.add_picture(io.BytesIO(red_png()), Inches(1), Inches(0.75), Inches(4), Inches(3))
    values = CategoryChartData()
    values.categories = ["May", "June"]
    values.add_series("Ships", [31, 28])
    second.shapes.add_chart(XL_CHART_TYPE.LINE, Inches(1), Inches(4), Inches(4), Inches(3), values)
    file.slides.add_slide(file.slide_layouts[6])
    return saved(file)


def workbook(**sheets):
    """A cell is a value, or a value and its number format."""
    file = openpyxl.Workbook()
    file.remove(file.active)
    for name, rows in sheets.items():
        sheet = file.create_sheet(name)
        for row, values in enumerate(rows, 1):
            for column, cell in enumerate(values, 1):
                value, number_format = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(row, column, value).number_format = number_format
    return file
