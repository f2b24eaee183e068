"""A parser's HTML as a tree.

Models leave `<` unescaped in formulas and comparisons, where an HTML parser would see a tag and drop some words.
So only the tags that parsers write count as tags here, and everything else is text.
"""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_VOID_TAGS = ("br", "hr", "img", "input", "col")
_TAGS = (
    *_VOID_TAGS, "html", "body", "div", "p", "span", "center", "h[1-6]", "ul", "ol", "li", "pre", "code", "a", "chem",
    "b", "strong", "i", "em", "u", "s", "del", "sup", "sub", "small", "big",
    "table", "caption", "colgroup", "thead", "tbody", "tfoot", "tr", "td", "th",
)  # fmt: skip
_NAME = "|".join(_TAGS)
_VALUE = r""""[^"]*"|'[^']*'|[^\s"'<>]+"""
_ATTRIBUTES = rf"(?:\s+(?:[\w-]+=(?:{_VALUE})|checked|disabled|display))*"
_TOKEN = re.compile(
    rf"<math(?P<math_attributes>{_ATTRIBUTES})\s*>(?P<latex>.*?)(?:</math>|(?=</(?:div|p|t[dh]|li)>)|\Z)"
    rf"|<(?P<closes>/?)(?P<tag>{_NAME})(?P<attributes>{_ATTRIBUTES})\s*/?>",
    re.DOTALL | re.IGNORECASE,
)
_CUT_OFF_TAG = re.compile(rf"""</[a-z1-6]*\Z|<(?:{_NAME}|math){_ATTRIBUTES}\s*(?:[\w-]+(?:=(?:"[^"<>]*)?)?|/)?\Z""")
# For each tag, the open ones that it ends, and those above which it ends none.
_IMPLIED_ENDS = {
    "td": (("td", "th"), ("tr", "table")),
    "th": (("td", "th"), ("tr", "table")),
    "tr": (("tr", "td", "th"), ("table",)),
    "li": (("li",), ("ul", "ol")),
}
# The readers recurse, so deeper tags are ignored. Their text is kept.
_MAX_DEPTH = 48


@dataclass
class Element:
    tag: str
    attributes: dict[str, str] = field(default_factory=dict)
    children: list["Element | str"] = field(default_factory=list)

    def descendants(self) -> Iterator["Element"]:
        for child in self.children:
            if isinstance(child, Element):
                yield child
                yield from child.descendants()

    @property
    def raw_text(self) -> str:
        """With its white space as it was written."""
        if self.tag == "br":
            return "\n"
        return "".join(child if isinstance(child, str) else child.raw_text for child in self.children)


def parse_html(source: str) -> Element:
    source = _CUT_OFF_TAG.sub("", source)
    stack = [Element("")]
    position = 0
    for token in _TOKEN.finditer(source):
        stack[-1].children.append(_unescape(source[position : token.start()]))
        position = token.end()
        if token["latex"] is not None:
            math = Element("math", _read_attributes(token["math_attributes"]), [_unescape(token["latex"])])
            stack[-1].children.append(math)
        elif token["closes"]:
            _close(stack, token["tag"].lower())
        else:
            _open(stack, Element(token["tag"].lower(), _read_attributes(token["attributes"])))
    stack[-1].children.append(_unescape(source[position:]))
    return stack[0]


def _open(stack: list[Element], element: Element) -> None:
    ended, barriers = _IMPLIED_ENDS.get(element.tag, ((), ()))
    for depth in range(len(stack) - 1, 0, -1):
        if stack[depth].tag in barriers:
            break
        if stack[depth].tag in ended:
            del stack[depth:]
    stack[-1].children.append(element)
    if element.tag not in _VOID_TAGS and len(stack) < _MAX_DEPTH:
        stack.append(element)


def _close(stack: list[Element], tag: str) -> None:
    """A tag that closes nothing is ignored."""
    for depth in range(len(stack) - 1, 0, -1):
        if stack[depth].tag == tag:
            del stack[depth:]
            return


def _read_attributes(source: str) -> dict[str, str]:
    pairs = re.findall(rf"([\w-]+)(?:=({_VALUE}))?", source)
    return {name.lower(): _unescape(value.strip("\"'")) for name, value in pairs}


def _unescape(text: str) -> str:
    """Only whole entities count. `html.unescape` alone would also change the `&times` of a formula's `a&times`."""
    return re.sub(r"&#?\w{1,8};", lambda entity: html.unescape(entity[0]), text)
