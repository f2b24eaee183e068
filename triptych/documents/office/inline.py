"""Writes a paragraph's runs of text as inline Markdown, or as a cell's text. What the user typed stays text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from urllib.parse import quote

from docling_core.types.doc import TextItem

from triptych.text.markdown import MATH, escape

# LaTeX passes through docling's HTML reader between two of these. Unicode reserves them for a program's own use.
INLINE_MATH = "\ufdd0"
DISPLAY_MATH = "\ufdd1"
_MARKED_MATH = re.compile(f"(?s)([{INLINE_MATH}{DISPLAY_MATH}])(.*?)\\1")
# At the start of a line, these would make a list, or the rule under a table's header.
_BLOCK_START = re.compile(r"(?m)^(?:\d{1,9}(?=[.)](?:\s|$))|(?=[-+](?:\s|$)|[-:| ]*\|[-:| ]*$))")


@dataclass(frozen=True)
class Span:
    """`style` is empty, `sup`, `sub`, `code`, `math` or `display_math`. `emphasis` is the Markdown that opens it."""

    text: str
    style: str = ""
    emphasis: str = ""
    link: str = ""


def read_spans(item: TextItem) -> Iterator[Span]:
    if item.label == "formula":
        yield Span(item.text, "math")
        return
    span = Span("", "code" if item.label == "code" else "", link=_safe_link(str(item.hyperlink or "")))
    if font := item.formatting:
        marks = {"~~": font.strikethrough, "**": font.bold, "*": font.italic}
        span = replace(
            span,
            style=span.style or {"super": "sup", "sub": "sub"}.get(font.script.value, ""),
            emphasis="".join(mark for mark, is_set in marks.items() if is_set),
        )
    yield from marked_spans(item.text, span)


def marked_spans(text: str, span: Span) -> Iterator[Span]:
    """Splits text at its marked formulas. The rest has the formatting of `span`."""
    done = 0
    for formula in _MARKED_MATH.finditer(text):
        yield replace(span, text=text[done : formula.start()])
        yield Span(formula[2], "math" if formula[1] == INLINE_MATH else "display_math")
        done = formula.end()
    yield replace(span, text=text[done:])


def to_markdown(spans: Sequence[Span]) -> str:
    # Dollar signs in the user's own text must not pair up as a formula.
    escapes_dollars = any("math" in span.style for span in spans) or re.search(MATH, to_text(spans)) is not None
    out = ""
    for link, group in groupby(_merged(spans), lambda span: span.link):
        linked = list(group)
        pieces = [_piece(span, escapes_dollars, is_link=bool(link)) for span in linked]
        text = ""
        for index, span in enumerate(linked):
            piece = _emphasised(pieces, index, span.emphasis)
            # A bracket at the end of one span and a parenthesis at the start of the next would make a link.
            text += f"\\{piece}" if text.endswith("]") and piece.startswith(("(", ":")) else piece
        before, core, after = _split_spaces(text)
        if link and core:
            # An exclamation mark before the bracket would make an image of the link.
            out = re.sub(r"!$", r"\\!", out + before) + f"[{core}]({link}){after}"
        else:
            out += text
    return _BLOCK_START.sub(r"\g<0>\\", _tidy(out))


def to_text(spans: Sequence[Span]) -> str:
    """It is plain, apart from LaTeX. Struck-out text gets Unicode's combining stroke."""
    forms = {"math": "${}$", "display_math": "${}$", "sup": "$^{{{}}}$", "sub": "$_{{{}}}$"}
    text = ""
    for span in _merged(spans):
        before, core, after = _split_spaces(span.text)
        if "~~" in span.emphasis:
            core = "".join(f"{each}\u0336" for each in core)
        # A raised number would otherwise run into the number before it.
        is_latex = "math" in span.style or re.fullmatch(r"[-+\w]+", core)
        text += before + (forms.get(span.style, "{}").format(core) if core and is_latex else core) + after
    return _tidy(text)


def _safe_link(target: str) -> str:
    """It is empty for a script or another unusual scheme, and for a place in the same file."""
    url = quote(target.strip(), safe="%/:?#@!&+,;=~")
    is_relative = not re.match(r"[^/?#]*[:&]|#|\.$", url)
    return url if is_relative or re.match(r"(?i)(https?|ftp)://|mailto:|tel:", url) else ""


def _merged(spans: Sequence[Span]) -> list[Span]:
    grouped = groupby((span for span in spans if span.text), lambda span: (span.style, span.emphasis, span.link))
    return [Span("".join(span.text for span in group), *key) for key, group in grouped]


def _piece(span: Span, escapes_dollars: bool, is_link: bool) -> str:
    before, core, after = _split_spaces(span.text)
    if not core:
        return span.text
    if "math" in span.style:
        core = escape(f"${' '.join(core.split())}$")
    elif span.style == "code":
        fence = "`" * (max(map(len, re.findall("`*", core))) + 1)
        padding = " " if "`" in core else ""
        core = padding.join((fence, " ".join(core.split()), fence))
    else:
        core = r"\$".join(map(escape, core.split("$"))) if escapes_dollars else escape(core)
        # These may make markup together with the start of the next span.
        core = re.sub(r"(?<!\\)[<&~]$", r"\\\g<0>", core)
        if is_link:
            core = re.sub(r"(?<!\\)[\[\]]", r"\\\g<0>", core)
        if span.style:
            core = f"<{span.style}>{core}</{span.style}>"
    return before + core + after


def _emphasised(pieces: list[str], index: int, marks: str) -> str:
    """Bold or italics inside a word are dropped, because Markdown's rules might leave their asterisks as text."""
    before, core, after = _split_spaces(pieces[index])
    left = ((pieces[index - 1] if index else " ") + before)[-1]
    right = (after + (pieces[index + 1] if index + 1 < len(pieces) else " "))[0]
    if not (left.isspace() or left in '(["“') or not (right.isspace() or right in '.,;:!?)]"”'):
        marks = marks.rstrip("*")
    return f"{before}{marks}{core}{marks[::-1]}{after}" if core else pieces[index]


def _split_spaces(text: str) -> tuple[str, str, str]:
    """The space before the text, the text, and the space after it."""
    core = text.strip()
    start = len(text) - len(text.lstrip())
    return text[:start], core, text[start + len(core) :]


def _tidy(text: str) -> str:
    """Drops empty lines and runs of spaces, which would end a paragraph or begin a block of code."""
    lines = (" ".join(line.split()) for line in text.splitlines())
    return "\n".join(line for line in lines if line)
