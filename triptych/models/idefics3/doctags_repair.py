"""Makes the DocTags that a model writes flat and well formed.

docling-core drops what is nested, cut off, wrongly closed or unknown to it, and all text that looks like a tag.
"""

import re
from dataclasses import dataclass

# Coordinates run from 0 to this.
GRID = 500
# A "<" in the page's own text passes through docling-core as this noncharacter.
BRACKET = "\ufdd1"

_TEXTS = r"title|text|caption|footnote|formula|code|list_item|page_(?:header|footer)|section_header_level_[1-6]"
_TEXTS += r"|checkbox_(?:un)?selected"
_ELEMENT = rf"{_TEXTS}|otsl|document_index|picture|chart|inline|key_value_region|paragraph|references"
_GROUP = r"doctag|(?:un)?ordered_list|group|form|page_break"
_CELL = r"<(?:[felux]cel|[cr]hed|srow)>"
_PAGE = f"<loc_0><loc_0><loc_{GRID}><loc_{GRID}>"


@dataclass
class _Element:
    name: str
    box: str
    content: str = ""
    ordered: bool = False


def repaired(output: str) -> str:
    without_cut_tag = re.sub(r"<[/\w]*$", "", output)
    text = "".join(map(_serialize, _elements(without_cut_tag)))
    # Each list item was written as a list of its own. This joins neighbours of one kind.
    return re.sub(r"</((?:un)?ordered_list)><\1>", "", text)


def _elements(output: str) -> list[_Element]:
    """A tag inside an element is the page's own text, unless it has a box, or ends the element."""
    found: list[_Element] = []
    open_elements: list[_Element] = []
    ordered = False
    for match in re.finditer(r"<(?!loc_)(/?)(\w+)>((?:<loc_\d+>)*)|<?[^<]*", output):
        closing = match[1]
        name = match[2] or ""
        box = _box(match[3] or "")
        is_element = re.fullmatch(_ELEMENT, name)
        is_group = re.fullmatch(_GROUP, name)
        current = open_elements[-1] if open_elements else None
        tag_follows = re.compile(r"\s*(<|$)").match(output, match.end())
        if current and current.name in ("inline", "key_value_region") and name != current.name and not is_group:
            current.content += match[0]
        elif not closing and ((box and not is_group) or (is_element and not current)):
            # A caption or a note interrupts a table. Anything else ends it.
            open_elements = (
                open_elements[:1] if name in ("caption", "footnote") and current and current.name == "otsl" else []
            )
            open_elements.append(_Element(name, box or _PAGE, ordered=ordered))
            found.append(open_elements[-1])
        elif closing and current and name == current.name:
            open_elements.pop()
        elif (is_group or (closing and is_element)) and (not current or (tag_follows and current.name != "code")):
            open_elements = []
            if is_group:
                ordered = name == "ordered_list" and not closing
        elif current:
            current.content += match[0]
        elif match[0].strip() and not name:
            found.append(_Element("text", _PAGE, match[0]))
            open_elements = [found[-1]]
    return found


def _box(tags: str) -> str:
    """The first four coordinates, clamped to the page and put in order. With fewer, there is no box."""
    numbers = [min(int(number[:4]), GRID) for number in re.findall(r"\d+", tags)[:4]]
    if len(numbers) < 4:
        return ""
    left, right = sorted(numbers[::2])
    top, bottom = sorted(numbers[1::2])
    return "".join(f"<loc_{n}>" for n in (left, top, max(right, left + 1), max(bottom, top + 1)))


def _serialize(element: _Element) -> str:
    name = element.name
    box = element.box
    content = re.sub(r"<loc_\d+>", "", element.content)
    picture = ""
    if name in ("picture", "chart"):
        picture = f"<picture>{box}</picture>"
        content = re.sub(rf"(?!{_CELL}|<nl>)</?\w+>", "", content)
    if name in ("otsl", "document_index", "picture", "chart") and re.search(_CELL, content):
        return f"{picture}<otsl>{box}{_rectangular(content)}</otsl>"
    if name in ("inline", "key_value_region"):
        content = re.sub(r"(?s)<formula>\s*(.*?)\s*</formula>", r" $\1$ ", content)
        content = " ".join(re.sub(rf"</?(?:{_ELEMENT}|(?:key|value|link)_\d+|_\w+_)>", " ", content).split())
    name = name if re.fullmatch(_TEXTS, name) else "text"
    # Code begins with a tag for its language, such as <_Python_>, which must stay a tag.
    own_bracket = r"<(?!_[^<>\s]+_>)|(?<=.)<" if name == "code" else "<"
    content = re.sub(own_bracket, BRACKET, content.strip(), flags=re.DOTALL)
    text = f"<{name}>{box}{content}</{name}>"
    kind = "ordered_list" if element.ordered else "unordered_list"
    return picture + (f"<{kind}>{text}</{kind}>" if name == "list_item" else text)


def _rectangular(content: str) -> str:
    """Pads a table's rows to one length, and ends each of them."""
    rows = []
    for row in content.split("<nl>"):
        _, *parts = re.split(f"({_CELL})", row)
        rows.append([_cell(tag, text.strip()) for tag, text in zip(parts[::2], parts[1::2], strict=True)])
    width = max(map(len, rows))
    return "".join("".join(row) + "<ecel>" * (width - len(row)) + "<nl>" for row in rows if row)


def _cell(tag: str, text: str) -> str:
    """A cell with text is a full cell. One without is empty, unless it continues a span."""
    if text:
        return "<fcel>" + text.replace("<", BRACKET)
    return tag if tag in ("<lcel>", "<ucel>", "<xcel>") else "<ecel>"
