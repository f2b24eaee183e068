"""Seeded documents of many pages, with known headings and tables. Chromium and LibreOffice break them into pages."""

import json
import subprocess
from base64 import b64decode
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.corpus import chromium
from benchmarks.corpus.styles import SANS, SERIF
from benchmarks.corpus.tables import MEASURES, measurement
from benchmarks.corpus.words import NOUNS, TOWNS, Words

# Each is the size of the headings at three levels, over the body's, and whether the last level is italic.
HEADING_STYLES = [
    ((1.6, 1.3, 1.1), False),
    ((1.45, 1.2, 1.0), False),
    ((1.3, 1.15, 1.0), True),
    ((1.2, 1.0, 1.0), True),
    ((1.8, 1.4, 1.2), False),
]


@dataclass
class LongDocument:
    """`headings` are pairs of a level and a text. Each table is the keys of its rows, which no other row has."""

    name: str
    producer: str
    has_bookmarks: bool
    is_tagged: bool
    html: str = ""
    headings: list[tuple[int, str]] = field(default_factory=list)
    tables: list[list[str]] = field(default_factory=list)


def describe(seed: int) -> LongDocument:
    words = Words(f"long/{seed}")
    producer = ("chromium", "libreoffice")[seed % 2]
    has_bookmarks = words.chance(0.3)
    # Chromium makes bookmarks only of a tagged PDF.
    is_tagged = words.chance(0.2) or (has_bookmarks and producer == "chromium")
    document = LongDocument(f"{seed:04}-{producer}", producer, has_bookmarks, is_tagged)
    has_title = words.chance(0.75)
    numbering = words.choice(["", "", "decimal", "decimal", "dotted", "roman"])
    table_style = _TableStyle(words.choice(["grid", "grid", "rows", "none"]), words.chance(0.6), words.chance(0.5))
    body = []
    if has_title:
        document.headings.append((1, words.title()))
        body.append(f"<h1>{document.headings[0][1]}</h1><p>Prepared by {words.person()}, {words.date(3)}</p>")
    counts = [0, 0, 0]
    depth = -1
    for _ in range(words.randint(10, 18)):
        depth = words.randint(0, min(depth + 1, 2)) if words.chance(0.5) else min(depth + 1, 2)
        counts[depth:] = [counts[depth] + 1] + [0] * (2 - depth)
        level = depth + 1 + has_title
        text = f"{_number(numbering, counts, depth)} {words.heading()}".strip()
        document.headings.append((level, text))
        body.append(f"<h{level}>{text}</h{level}>")
        body += [f"<p>{words.paragraph(2, 8)}</p>" for _ in range(words.randint(1, 3))]
        if words.chance(0.2):
            tag = words.choice(["ul", "ol"])
            body.append(f"<{tag}>{''.join(f'<li>{words.point()}</li>' for _ in range(words.randint(3, 7)))}</{tag}>")
        if words.chance(0.25):
            body.append(_tables(words, document, table_style))
    css = _stylesheet(words, has_title)
    document.html = f"<!doctype html><html lang=en><meta charset=utf-8><style>{css}</style><body>{''.join(body)}"
    return document


@dataclass(frozen=True)
class _TableStyle:
    rules: str
    repeats_header: bool
    has_captions: bool


def _number(numbering: str, counts: list[int], depth: int) -> str:
    if numbering == "roman":
        tens, units = divmod(counts[0], 10)
        roman = "X" * tens + ("", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX")[units]
        return f"{(roman, chr(64 + counts[1]), counts[2])[depth]}."
    decimal = ".".join(map(str, counts[: depth + 1]))
    return {"": "", "decimal": decimal, "dotted": f"{decimal}."}[numbering]


def _tables(words: Words, document: LongDocument, style: _TableStyle) -> str:
    """One table, or two that only a page break parts. Those two often have the same number of columns."""
    count = words.randint(2, 4)
    html = _table(words, document, style, words.sample(MEASURES, count), "")
    if words.chance(0.4):
        count = count if words.chance(0.7) else words.randint(2, 4)
        html += _table(words, document, style, words.sample(MEASURES, count), "page-break-before: always;")
    return html


def _table(words: Words, document: LongDocument, style: _TableStyle, measures: list[str], start: str) -> str:
    number = len(document.tables) + 1
    keys = [f"K{number:02}-{row:03}" for row in range(words.choice([5, 12, 25, 40, 70]))]
    document.tables.append(keys)
    border = {"grid": "border: .5pt solid #444", "rows": "border-bottom: .5pt solid #444", "none": ""}[style.rules]
    forms = [words.randrange(4) for _ in measures]
    names = words.choice([TOWNS, NOUNS])

    def row(tag: str, texts: list[str]) -> str:
        sides = ["left", "left", *["right"] * len(measures)]
        cells = (
            f'<{tag} align={side} style="{border}">{text}</{tag}>' for side, text in zip(sides, texts, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    head = row("th", ["Code", words.choice(["Subject", "Site", "Item"]), *measures])
    head = f"<thead>{head}</thead>" if style.repeats_header else head
    rows = (row("td", [key, words.choice(names).capitalize(), *(measurement(words, f) for f in forms)]) for key in keys)
    caption = ""
    if style.has_captions:
        caption = f'<p style="{start} page-break-after: avoid">Table {number}: {words.title()}.</p>'
        start = ""
    width = words.choice(["100%", "100%", "80%"])
    return f'{caption}<table width={width} cellspacing=0 cellpadding=3 style="{start}">{head}{"".join(rows)}</table>'


def _stylesheet(words: Words, has_title: bool) -> str:
    size = words.choice([10, 10.5, 11, 12])
    font = words.choice(SERIF + SANS)
    heading_font = words.choice([font, words.choice(SANS)])
    scales, is_last_italic = words.choice(HEADING_STYLES)
    header = words.choice(["", words.company()])
    css = f"""@page {{size: 595pt 842pt; margin: {words.choice([57, 72])}pt}}
    body, p, td, th, li {{font-family: '{font}'; font-size: {size}pt}}
    p {{margin-top: 0; margin-bottom: 6pt; text-align: {words.choice(["left", "justify"])}}}
    table {{border-collapse: collapse; margin-bottom: 10pt}}
    """
    for level, scale in enumerate([2.3, *scales] if has_title else scales, start=1):
        slant = "italic" if is_last_italic and level == 3 + has_title else "normal"
        css += f"""h{level} {{font-family: '{heading_font}'; font-size: {size * scale:.1f}pt; font-weight: bold;
        font-style: {slant}; margin-top: 12pt; margin-bottom: 6pt; page-break-after: avoid}}"""
    # LibreOffice ignores these.
    margins = f"@top-left {{content: '{header}'; font-size: 8pt}} @bottom-center {{content: counter(page)}}"
    return f"{css} @page {{{margins}}}"


def render(documents: list[LongDocument], folder: Path, scratch: Path) -> None:
    """Writes NAME.pdf for each."""
    _print_with_chromium([each for each in documents if each.producer == "chromium"], folder, scratch)
    batches: dict[tuple[bool, bool], list[Path]] = {}
    for document in documents:
        if document.producer == "libreoffice":
            source = scratch / f"{document.name}.html"
            source.write_text(document.html, "utf-8")
            batches.setdefault((document.is_tagged, document.has_bookmarks), []).append(source)
    profile = f"-env:UserInstallation={(scratch / 'libreoffice').as_uri()}"
    for flags, sources in batches.items():
        names = ("UseTaggedPDF", "ExportBookmarks")
        options = {name: {"type": "boolean", "value": str(on).lower()} for name, on in zip(names, flags, strict=True)}
        command = ["soffice", profile, "--headless", "--infilter=HTML (StarWriter)", "--convert-to"]
        command.append(f"pdf:writer_pdf_Export:{json.dumps(options)}")
        subprocess.run([*command, *sources], cwd=folder, check=True, capture_output=True)


def _print_with_chromium(documents: list[LongDocument], folder: Path, scratch: Path) -> None:
    with chromium.browser_tab(scratch) as (browser, target, session):
        for document in documents:
            chromium.call(browser, "Page.setDocumentContent", session, frameId=target, html=document.html)
            options = {"generateTaggedPDF": document.is_tagged, "generateDocumentOutline": document.has_bookmarks}
            pdf = chromium.call(browser, "Page.printToPDF", session, preferCSSPageSize=True, **options)["data"]
            (folder / f"{document.name}.pdf").write_bytes(b64decode(pdf))
