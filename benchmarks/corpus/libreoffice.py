"""Lays pages out for Writer and slides for Impress, and exports them with LibreOffice."""

import json
import subprocess
from html import escape
from itertools import groupby
from pathlib import Path

from benchmarks.corpus.content import estimated_height
from benchmarks.corpus.odf import Document
from benchmarks.corpus.page import Block, Page, grouped, halves


def flow(document: Document, blocks: list[Block]) -> str:
    xml = ""
    for group in grouped(blocks):
        block = group[0]
        if block.type == "item":
            xml += document.item_list(group)
        elif block.type == "table":
            xml += document.table(block)
        elif block.type == "figure":
            image = document.image(block, 'text:anchor-type="as-char"')
            xml += document.paragraph(image, align="center", after=0, layout='fo:keep-with-next="always"')
        else:
            xml += document.text_block(block)
    return xml


def margin_text(document: Document, text: str, align: str, parent: str) -> str:
    scale = min(0.8, 11 / document.page.style.size)
    return document.paragraph(escape(text), scale=scale, align=align, after=0, text='fo:color="#555555"', parent=parent)


def writer_xml(page: Page) -> str:
    style = page.style
    document = Document(page)
    body = ""
    for index, (place, blocks) in enumerate(page.sections()):
        if place == "pair":
            # People put blocks side by side with a table that has no borders.
            left, right = (flow(document, half) for half in halves(blocks))
            cells = "".join(f"<table:table-cell>{xml or '<text:p/>'}</table:table-cell>" for xml in (left, "", right))
            width = style.width_of(blocks[0])
            body += document.grid([width, style.gap, width], f"<table:table-row>{cells}</table:table-row>")
        elif place == "columns":
            columns = f'<style:columns fo:column-count="{style.columns}" fo:column-gap="{style.gap:.1f}pt"/>'
            name = document.style("section", f"<style:section-properties>{columns}</style:section-properties>")
            body += f'<text:section text:style-name="{name}" text:name="Part{index}">'
            body += f"{flow(document, blocks)}</text:section>"
        else:
            body += flow(document, blocks)
    master = ""
    if page.header:
        master += f"<style:header>{margin_text(document, page.header, 'start', 'Header')}</style:header>"
    if page.footer:
        align = "center" if style.centered_title else "end"
        master += f"<style:footer>{margin_text(document, page.footer, align, 'Footer')}</style:footer>"
    return document.finish("text", master, body)


def frame(document: Document, blocks: list[Block], x: float, y: float, height: float) -> str:
    block = blocks[0]
    position = f'svg:x="{x:.1f}pt" svg:y="{y:.1f}pt"'
    properties = '<style:graphic-properties draw:stroke="none" draw:fill="none" draw:textarea-vertical-align="top"/>'
    if block.type == "title":
        position += (
            f' presentation:class="title" presentation:style-name="{document.style("presentation", properties)}"'
        )
    else:
        position += f' draw:style-name="{document.style("graphic", properties)}"'
    if block.type == "figure":
        return document.image(block, position)
    width = document.page.style.width_of(block)
    if block.type == "table":
        width = sum(document.page.style.column_widths(block))
        xml = document.table(block)
    else:
        xml = f"<draw:text-box>{flow(document, blocks)}</draw:text-box>"
    return f'<draw:frame {position} svg:width="{width:.1f}pt" svg:height="{height:.1f}pt">{xml}</draw:frame>'


def impress_xml(page: Page) -> str:
    style = page.style
    document = Document(page)
    frames = ""
    top = 0.7 * style.margin
    for place, blocks in page.sections():
        y = top
        for side, stack in enumerate(halves(blocks) if place == "pair" else [blocks]):
            x = style.margin + side * (style.width_of(blocks[0]) + style.gap)
            y = top
            # Neighbouring text shares one box, so that it cannot overlap.
            for _, group in groupby(stack, lambda b: b.type if b.type in ("title", "table", "figure") else "text"):
                members = list(group)
                height = sum(estimated_height(block, style) for block in members)
                frames += frame(document, members, x, y, height - style.size)
                y += height
        top = y
    if page.footer:
        box = f'svg:x="{style.margin}pt" svg:y="{style.height - 30}pt" svg:width="{style.width - 2 * style.margin}pt"'
        name = document.style("graphic", '<style:graphic-properties draw:stroke="none" draw:fill="none"/>')
        text = f"<draw:text-box>{margin_text(document, page.footer, 'end', 'Footer')}</draw:text-box>"
        frames += f'<draw:frame draw:style-name="{name}" {box} svg:height="18pt">{text}</draw:frame>'
    return document.finish("presentation", "", f'<draw:page draw:master-page-name="Standard">{frames}</draw:page>')


def render(pages: list[Page], folder: Path) -> None:
    batches: dict[tuple[str, bool], list[Path]] = {}
    for page in pages:
        is_slide = page.kind == "slide"
        source = folder / f"{page.name}.{'fodp' if is_slide else 'fodt'}"
        source.write_text(impress_xml(page) if is_slide else writer_xml(page), "utf-8")
        batches.setdefault(("impress" if is_slide else "writer", page.style.tagged), []).append(source)
    profile = f"-env:UserInstallation={(folder / 'libreoffice').as_uri()}"
    for (program, tagged), sources in batches.items():
        options = json.dumps({"UseTaggedPDF": {"type": "boolean", "value": str(tagged).lower()}})
        command = ["soffice", profile, "--headless", "--convert-to", f"pdf:{program}_pdf_Export:{options}", *sources]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
