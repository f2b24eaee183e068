"""An HTML or a Markdown file as one page. Markdown is read as the HTML that it stands for."""

import html
from typing import Any

from bs4.dammit import EncodingDetector
from docling.backend.html_backend import HTMLDocumentBackend
from docling.datamodel.backend_options import HTMLBackendOptions
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.front_matter import front_matter_plugin

from triptych.documents.office.backends import open_backend
from triptych.documents.office.blocks import BlockReader
from triptych.documents.office.inline import DISPLAY_MATH, INLINE_MATH, Span, to_markdown
from triptych.documents.office.pages import Part, flowing_page
from triptych.settings import Limits
from triptych.text.page import Page

_INVISIBLE = str.maketrans({"\xa0": " ", "\xad": None, "\u200b": None, "\ufeff": None})


def declared_charset(data: bytes) -> str | None:
    """The one in the page's <meta>. It is None for those that `decode_text` reads without being told."""
    charset = EncodingDetector.find_declared_encoding(data, is_html=True)
    return None if charset in ("utf-8", "utf-16", "iso-8859-1", "windows-1252", "us-ascii") else charset


def read_html(text: str, limits: Limits) -> list[Page]:
    # docling would replace dashes and quotation marks by ASCII, and drop the joiners that Persian and Hindi need.
    HTMLDocumentBackend._clean_unicode = staticmethod(lambda text: text.translate(_INVISIBLE))  # type: ignore[method-assign]
    # With fetching off, `fetch_images` reads only the pictures in data: URLs.
    options = HTMLBackendOptions(  # type: ignore[call-arg]
        add_title=False,
        infer_furniture=False,
        fetch_images=True,
        max_image_pixels=limits.max_pixels,
        max_image_data_base64_bytes=limits.max_unpacked_bytes,
    )
    # The byte order mark overrules any <meta> that names the file's former encoding.
    backend = open_backend(HTMLDocumentBackend, options, text.encode("utf-8-sig"), "html")
    _mark_formulas(backend.soup)
    # docling numbers a list's items only if the list says where it starts.
    for numbered in backend.soup("ol", start=False):
        numbered["start"] = "1"
    parts = []
    # A browser shows <title> only on the tab, so it counts as the page's header.
    if (title := backend.soup.title) and (name := to_markdown([Span(title.extract().get_text())])):
        parts.append(Part.of("header", name))
    document = backend.convert()
    return [flowing_page(0, parts + BlockReader(document, limits).read(document.body))]


def read_markdown(text: str, limits: Limits) -> list[Page]:
    """docling's own back end for Markdown knows neither formulas nor footnotes."""
    parser = MarkdownIt("commonmark", {"maxNesting": 100}).enable(["table", "strikethrough"])
    # A link that it rejects would stay as Markdown in the text. Unsafe targets are dropped later, as in HTML.
    parser.validateLink = lambda url: True  # type: ignore[method-assign]
    parser.use(front_matter_plugin)
    parser.use(footnote_plugin, inline=False)
    parser.use(dollarmath_plugin, allow_labels=False, allow_space=False, allow_digits=False)
    rules = {
        "math_inline": lambda token: f'<math alttext="{html.escape(token.content)}"></math>',
        "math_block": lambda token: f'<p><math display="block" alttext="{html.escape(token.content)}"></math></p>',
        "front_matter": lambda token: f'<pre><code class="language-yaml">{html.escape(token.content)}</code></pre>',
        "footnote_ref": lambda token: f"<sup>[{token.meta['id'] + 1}]</sup>",
        "footnote_anchor": lambda token: "",
        "footnote_block_open": lambda token: "",
        "footnote_block_close": lambda token: "",
        "footnote_close": lambda token: "",
    }
    for name in rules:
        parser.add_render_rule(name, lambda _, tokens, index, *rest: rules[tokens[index].type](tokens[index]))
    parser.add_render_rule("footnote_open", _open_footnote)
    return read_html(f"<body>{parser.render(text)}</body>", limits)


def _open_footnote(renderer: Any, tokens: list[Any], index: int, *rest: Any) -> str:
    """The note's number begins its first paragraph."""
    tokens[index + 1].hidden = tokens[index + 1].type == "paragraph_open"
    return f"<p>[{tokens[index].meta['id'] + 1}] "


def _mark_formulas(soup: Any) -> None:
    """Replaces MathML that comes with its LaTeX, as KaTeX and Wikipedia write it, by that LaTeX between two marks."""
    for formula in soup("math"):
        annotation = formula.find("annotation", encoding="application/x-tex")
        if latex := annotation.get_text() if annotation else formula.get("alttext"):
            mark = DISPLAY_MATH if formula.get("display") == "block" else INLINE_MATH
            formula.replace_with(f"{mark}{latex.strip()}{mark}")
