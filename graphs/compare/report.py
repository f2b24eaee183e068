"""The comparison as one HTML page, which loads nothing and runs no script."""

import base64
import io
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from statistics import median

from PIL import Image

from graphs.compare.agreement import score
from graphs.compare.blocks import blocks_html
from graphs.compare.results import ComparedPage, Parser, Result

_IMAGE_SIDE = 1400
_MAX_MISSED_WORDS = 60
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def report(parsers: Sequence[Parser], pages: Sequence[ComparedPage], mode: str) -> str:
    style = files("graphs.compare").joinpath("style.css").read_text("utf-8")
    # Pointing at a parser's column shows its boxes on the page.
    style += "".join(f".page:has(.result.n{n}:hover) svg.n{n} {{ display: block; }}\n" for n in range(len(parsers)))
    summaries = "".join(_summary(parser, [page.results[n] for page in pages]) for n, parser in enumerate(parsers))
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>Parsers side by side</title><style>{style}</style></head>
<body style="--parsers:{len(parsers)}"><h1>Parsers side by side</h1>
<table class="summary"><tr><th>Parser</th><th>Agreement with the text layer</th><th>Seconds a page, median</th>
<th>Seconds in all</th><th>Seconds to load</th><th>Tokens</th><th>Pages read whole</th></tr>{summaries}</table>
<p class="note">In mode <code>{mode}</code>, one page at a time.
Agreement is the F1 score of the words, in any order, on
pages that have a text layer. It says nothing of reading order, tables' structure or formulas, so read those below.
<mark>Marked words</mark> are not in the layer. Point at a parser's column to see its boxes on the page.</p>
{"".join(_page(page, parsers) for page in pages)}</body></html>
"""


def _summary(parser: Parser, results: list[Result]) -> str:
    seconds = [result.seconds for result in results]
    whole = sum(result.page.status in ("ok", "blank") for result in results)
    cells = (
        _percent(score(result.agreement for result in results if result.agreement)),
        f"{median(seconds):.1f}" if seconds else "",
        f"{sum(seconds):.1f}",
        f"{parser.load_seconds:.1f}",
        f"{sum(result.page.tokens for result in results):,}",
        f"{whole} of {len(results)}",
    )
    name = f"<b>{escape(parser.name)}</b>"
    if parser.description != parser.name:
        name += f"<br><small>{escape(parser.description)}</small>"
    return f"<tr><td>{name}</td>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _page(page: ComparedPage, parsers: Sequence[Parser]) -> str:
    title = escape(f"{page.path}, page {page.layer.index + 1}")
    figure = f"<p>{escape(page.layer.error or 'The page is blank.')}</p>"
    if page.layer.image:
        boxes = "".join(_boxes(n, result) for n, result in enumerate(page.results))
        figure = f'<img alt="{title}" src="{_data_url(page.layer.image)}">{boxes}'
    columns = "".join(_result(n, parsers[n], result) for n, result in enumerate(page.results))
    return f'<h2>{title}</h2><section class="page"><figure>{figure}</figure>{columns}</section>\n'


def _result(number: int, parser: Parser, result: Result) -> str:
    page = result.page
    agreement = result.agreement
    facts = [f"{result.seconds:.1f} s", f"{page.tokens:,} tokens"]
    facts.append(f"agreement {_percent(score([agreement]))}" if agreement else "no text layer")
    if page.status not in ("ok", "blank"):
        facts.append(f'<span class="bad">{escape(page.error or page.status)}</span>')
    missed = ""
    if agreement and agreement.missed:
        words = list(agreement.missed)
        shown = " ".join(words[:_MAX_MISSED_WORDS]) + (" …" if len(words) > _MAX_MISSED_WORDS else "")
        missed = f'<p class="missed"><b>Missed ({agreement.missed.total()}):</b> {escape(shown)}</p>'
    return (
        f'<article class="result n{number}"><header><b>{escape(parser.name)}</b><br>{" · ".join(facts)}</header>'
        f'<div dir="auto">{blocks_html(page.blocks, agreement.unknown if agreement else ())}</div>{missed}</article>'
    )


def _boxes(number: int, result: Result) -> str:
    rectangles = "".join(
        f'<rect x="{left:.4f}" y="{top:.4f}" width="{right - left:.4f}" height="{bottom - top:.4f}"/>'
        for left, top, right, bottom in dict.fromkeys(block.box for block in result.page.blocks)
    )
    return f'<svg class="n{number}" viewBox="0 0 1 1" preserveAspectRatio="none">{rectangles}</svg>'


def _percent(share: float | None) -> str:
    return "no text layer" if share is None else f"{share:.1%}"


def _data_url(jpeg: bytes) -> str:
    image = Image.open(io.BytesIO(jpeg))
    # A long strip keeps its width.
    image.thumbnail((_IMAGE_SIDE, 10 * _IMAGE_SIDE))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=70)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
