"""Writes pages as HTML, and prints them with one Chromium process."""

import json
import os
import subprocess
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.corpus.figures import chart_svg, picture
from benchmarks.corpus.page import Block, Page, grouped, halves, nested, runs
from benchmarks.corpus.words import soft_hyphens

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe"
)
TAGS = {"": "{}", "a": '<a href="https://example.com/">{}</a>', "note": "<sup>{}</sup>"}
RULES = {
    "grid": "td, th {border: .5pt solid #444} th {background: #e4e4e4}",
    "booktabs": ".data {border-block: 1pt solid} thead, th[colspan='2'] {border-bottom: .5pt solid}",
    "zebra": "th {background: var(--accent); color: white} .data tbody tr:nth-child(even) {background: #edf0f4}",
    "none": "",
}


def inline(text: str) -> str:
    return "".join(TAGS.get(tag, f"<{tag}>{{}}</{tag}>").format(escape(piece)) for tag, piece in runs(text))


def list_html(items: list[Block]) -> str:
    tag = "ol" if items[0].label else "ul"
    html = ""
    for item, children in nested(items):
        inner = "".join(f"<li>{inline(child.text)}</li>" for child in children)
        html += f"<li>{inline(item.text)}{f'<{tag}>{inner}</{tag}>' if inner else ''}</li>"
    return f"<{tag}>{html}</{tag}>"


def table_html(block: Block) -> str:
    rows = []
    for cells in block.rows():
        tag = "th" if cells[0].row < block.header_rows else "td"
        html = ""
        for cell in cells:
            style = f"text-align: {cell.align}; font-weight: {'bold' if cell.bold else 'normal'}"
            html += f'<{tag} rowspan={cell.rowspan} colspan={cell.colspan} style="{style}">{escape(cell.text)}</{tag}>'
        rows.append(f"<tr>{html}</tr>")
    head = "".join(rows[: block.header_rows])
    return f"<table class=data><thead>{head}</thead><tbody>{''.join(rows[block.header_rows :])}</tbody></table>"


def block_html(page: Page, block: Block) -> str:
    text = inline(block.text)
    match block.type:
        case "title":
            return f"<h1>{text}</h1>"
        case "heading":
            return f"<h{block.level + 1}>{block.label} {text}</h{block.level + 1}>"
        case "paragraph":
            return f"<p>{inline(soft_hyphens(block.text)) if page.style.hyphenated else text}</p>"
        case "table":
            return table_html(block)
        case "code":
            return f"<pre><code>{text}</code></pre>"
        case "formula":
            return f"<div class=formula><math display=block>{block.mathml}</math>{block.label}</div>"
        case "figure" if block.bars:
            return f"<figure>{chart_svg(page, block)}</figure>"
        case "figure":
            source = f"data:image/jpeg;base64,{b64encode(picture(page)).decode()}"
            return f'<figure><img src="{source}" style="width: {page.style.figure_size(block)[0]}pt"></figure>'
        case "fields":
            pairs = [line.split("\t") for line in text.split("\n")]
            return "".join(f"<div class=field><span>{key}</span><span>{value}</span></div>" for key, value in pairs)
    return f"<div class={block.type}>{text}</div>"


def flow_html(page: Page, blocks: list[Block]) -> str:
    return "".join(list_html(g) if g[0].type == "item" else block_html(page, g[0]) for g in grouped(blocks))


def stylesheet(page: Page) -> str:
    style = page.style
    small = f"font: {min(0.8 * style.size, 11)}pt '{style.font}'; color: #555"
    side = "center" if style.centered_title else "right"
    return f"""
    @page {{size: {style.width}pt {style.height}pt; margin: {style.margin}pt;
      @top-left {{content: "{page.header}"; {small}}} @bottom-{side} {{content: "{page.footer}"; {small}}}}}
    body {{margin: 0; font: {style.size}pt/{style.leading} '{style.font}'; --accent: #{style.accent};
      display: flex; flex-direction: column; min-height: {style.height - 2 * style.margin - 2}pt}}
    h1, h2, h3 {{font-family: '{style.heading_font}'; color: var(--accent); margin: .8em 0 .4em; break-after: avoid}}
    h1 {{font-size: {style.title_scale}em; margin-top: 0}}
    h2 {{font-size: {style.heading_size(1)}pt}} h3 {{font-size: {style.heading_size(2)}pt}}
    h1, .subtitle {{text-align: {"center" if style.centered_title else "left"}}} .subtitle {{margin-bottom: 1em}}
    p {{margin: 0 0 {0 if style.indented else 0.6}em; text-align: {"justify" if style.justified else "left"}}}
    p + p {{text-indent: {1.5 if style.indented else 0}em}} sup {{line-height: 0}}
    ul, ol {{margin: .3em 0; padding-left: 1.8em}} ol ol {{list-style: lower-alpha}}
    pre {{background: #f3f3f3; padding: .4em; break-inside: avoid}}
    code {{font: {0.8 * style.size}pt 'Liberation Mono'}}
    .columns {{columns: {style.columns}; gap: {style.gap}pt}} .address {{white-space: pre-line}}
    .pair {{display: grid; grid-template-columns: 1fr 1fr; gap: {style.gap}pt; margin: .6em 0 1.2em}}
    .field {{display: flex; justify-content: space-between; margin-left: 20%}}
    .formula {{display: flex; align-items: center; margin: .6em 0}} math {{flex: 1; font-family: 'Latin Modern Math'}}
    figure {{margin: .6em 0 0; text-align: center; break-after: avoid}}
    .caption {{font-size: .9em; text-align: center; margin: .5em 0}} .caption:has(+ table) {{break-after: avoid}}
    .data {{border-collapse: collapse; font-size: .9em; margin: .3em auto 1em; break-inside: avoid;
      width: {"100%" if style.stretch_tables else "auto"}}}
    td, th {{padding: .2em .55em; vertical-align: {"top" if style.leading < 1.3 else "middle"}}} {RULES[style.rules]}
    aside {{margin-top: auto; padding-top: .3em; border-top: .5pt solid; font-size: .8em}}
    """


def page_html(page: Page) -> str:
    body = ""
    for place, blocks in page.sections():
        if place == "pair":
            html = "".join(f"<div>{flow_html(page, half)}</div>" for half in halves(blocks))
        else:
            html = flow_html(page, blocks)
        body += f"<div class={place}>{html}</div>"
    if page.footnote:
        body += f"<aside><sup>1</sup> {inline(page.footnote)}</aside>"
    return f"<!doctype html><html lang=en><title>{page.name}</title><style>{stylesheet(page)}</style><body>{body}"


def call(browser: subprocess.Popen[bytes], method: str, session: str = "", **params: Any) -> dict[str, Any]:
    """Sends one DevTools command, and waits for its result."""
    assert browser.stdin and browser.stdout
    message = {"id": 1, "method": method, "params": params} | ({"sessionId": session} if session else {})
    browser.stdin.write(json.dumps(message).encode() + b"\0")
    browser.stdin.flush()
    while data := b"".join(iter(lambda: browser.stdout.read(1).strip(b"\0"), b"")):
        reply = json.loads(data)
        if "error" in reply:
            raise RuntimeError(f"Chromium refused {method}: {reply['error']}")
        if "result" in reply:
            return reply["result"]
    raise RuntimeError(f"Chromium ended during {method}")


@contextmanager
def browser_tab(folder: Path) -> Iterator[tuple[subprocess.Popen[bytes], str, str]]:
    """Gives the browser, and its tab's target and session."""
    flags = [*FLAGS.split(), f"--user-data-dir={folder / 'chromium'}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    # Chromium reads commands from descriptor 3, and answers on descriptor 4.
    command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", *flags, "about:blank"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as browser:
        target = call(browser, "Target.createTarget", url="about:blank")["targetId"]
        session = call(browser, "Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        yield browser, target, session
        call(browser, "Browser.close")


def render(pages: list[Page], folder: Path) -> None:
    with browser_tab(folder) as (browser, target, session):
        for page in pages:
            call(browser, "Page.setDocumentContent", session, frameId=target, html=page_html(page))
            loaded = "Promise.all([...document.images].map(image => image.decode()))"
            call(browser, "Runtime.evaluate", session, expression=loaded, awaitPromise=True)
            options = {"preferCSSPageSize": True, "printBackground": True, "generateTaggedPDF": page.style.tagged}
            pdf = call(browser, "Page.printToPDF", session, **options)["data"]
            (folder / f"{page.name}.pdf").write_bytes(b64decode(pdf))
