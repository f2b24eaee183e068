"""An HTML or a Markdown file as one page. Markdown is read as the HTML that it stands for."""

import html
import re
import secrets
from dataclasses import replace
from itertools import takewhile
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
from triptych.documents.office.formulas import mathml_to_latex
from triptych.documents.office.inline import DISPLAY_MATH, INLINE_MATH, Span, to_markdown
from triptych.documents.office.pages import Part, flowing_page
from triptych.settings import Limits
from triptych.text.page import Page

_INVISIBLE = str.maketrans({"\xa0": " ", "\xad": None, "\u200b": None, "\ufeff": None})
# Inside these, docling keeps a paragraph apart from the text around it.
_CONTAINERS = {"[document]", "html", "body", "main", "article", "section", "aside", "div", "figure", "ul", "ol", "li"}
# In a browser, each of these takes all the text up to its end tag for its own. GitHub shows them as text.
_RAW_TEXT_TAG = re.compile(r"(?i)</?(title|textarea|style|xmp|iframe|noembed|noframes|script|plaintext)[\s/>]")


def declared_charset(data: bytes) -> str | None:
    """The one in the page's <meta>. It is None for those that `decode_text` reads without being told."""
    charset = EncodingDetector.find_declared_encoding(data, is_html=True)
    return None if charset in ("utf-8", "utf-16", "iso-8859-1", "windows-1252", "us-ascii") else charset


def read_html(text: str, limits: Limits) -> list[Page]:
    return [flowing_page(0, _parts(text, limits))]


def _parts(text: str, limits: Limits) -> list[Part]:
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
    backend._close_implied_end_tags(backend.soup)
    backend._fix_invalid_paragraph_structure(backend.soup)
    _add_implied_rows(backend.soup)
    fragments = _set_aside(backend.soup)
    _flatten_code(backend.soup)
    document = backend.convert()
    for part in BlockReader(document, limits).read(document.body):
        if part.block.text not in fragments:
            parts.append(part)
            continue
        fragment, quotes = fragments[part.block.text]
        for inner in _parts(f"<body>{fragment}</body>", limits):
            parts.append(replace(inner, block=replace(inner.block, quote_depth=inner.block.quote_depth + quotes)))
    return parts


def _add_implied_rows(soup: Any) -> None:
    """A browser puts cells that have no <tr> into a row. docling would drop them."""
    for group in soup(["table", "thead", "tbody", "tfoot"]):
        row = None
        for child in group.find_all(recursive=False):
            if child.name not in ("td", "th"):
                row = None
            elif row is None:
                row = child.wrap(soup.new_tag("tr"))
            else:
                row.append(child)


def _set_aside(soup: Any) -> dict[str, tuple[str, int]]:
    """docling has no quotations, and runs a list item's code into its line. So these are read apart.

    A random word takes the place of each. The result has each word's HTML, and the quotation levels that it adds.
    """
    fragments = {}
    for tag in soup(["blockquote", "pre"]):
        parents = list(tag.parents)
        # One that is inside another has been set aside with it, and no longer leads up to the page.
        if not parents or parents[-1] is not soup or not all(map(_is_plain_container, parents)):
            continue
        word = secrets.token_hex(16)
        placeholder = soup.new_tag("p", string=word)
        item = tag.find_parent("li")
        if item is None and tag.name == "blockquote":
            fragments[word] = (tag.decode_contents(), 1)
            tag.clear()
            tag.append(placeholder)
        elif item is not None and _follows_text(tag, item):
            # The rest of the item goes with it, which keeps the order.
            levels = [tag, *takewhile(lambda parent: parent is not item, parents)]  # noqa: B023
            rest = [tag, *(sibling for level in levels for sibling in level.next_siblings)]
            holder = soup.new_tag("div")
            holder.extend(rest)
            fragments[word] = (holder.decode_contents(), 0)
            item.append(placeholder)
            placeholder.wrap(soup.new_tag("li")).wrap(soup.new_tag("ul"))
    return fragments


def _is_plain_container(tag: Any) -> bool:
    is_hidden = tag.has_attr("hidden") or HTMLDocumentBackend._has_inline_hidden_style(tag)
    return tag.name in _CONTAINERS and not is_hidden


def _follows_text(tag: Any, item: Any) -> bool:
    """An item without text of its own would lose its number."""
    before = takewhile(lambda node: node is not item, tag.previous_elements)
    return any(node.name is None and node.strip() for node in before)


def _flatten_code(soup: Any) -> None:
    """docling would cut a block of code into inline pieces at each bold word or link."""
    for block in soup("pre"):
        for tag in block.find_all(True):
            if tag.name not in ("code", "br", "span", "div", "script", "style"):
                tag.name = "span"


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
        "html_inline": lambda token: (html.escape if _RAW_TEXT_TAG.match(token.content) else str)(token.content),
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
    """Replaces MathML by LaTeX between two marks. KaTeX and Wikipedia include the LaTeX that the author wrote."""
    for formula in soup("math"):
        annotation = formula.find("annotation", encoding="application/x-tex")
        if latex := annotation.get_text() if annotation else formula.get("alttext") or mathml_to_latex(formula):
            mark = DISPLAY_MATH if formula.get("display") == "block" else INLINE_MATH
            formula.replace_with(f"{mark}{latex.strip()}{mark}")
