"""A PDF's pages from the text layer alone, in this process, as /v1/ocr gives them."""

from triptych.documents.layer.page import plan_page
from triptych.documents.layout import lay_out
from triptych.documents.types import Reading
from triptych.documents.writer import PageWriter, WriterOptions
from triptych.media.pages.pdfium import Pdf


def plan(data, index=0):
    return plan_page(Pdf(data, None), index, 144)


def read(data, index=0):
    planned = plan(data, index)
    readings = [Reading(planned.page_info)] if planned.is_scan else []
    return PageWriter(WriterOptions()).write(lay_out(index, planned, readings, None, "text"))


def markdown(data, index=0):
    return read(data, index)["markdown"]
