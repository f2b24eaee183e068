"""DocTags as a model writes them, made flat and well formed.

docling-core drops what is nested, cut off, wrongly closed or unknown to it, and all text that looks like a tag.
"""

import re
from dataclasses import dataclass

GRID = 500
# A bracket of the page's own passes through docling-core as this noncharacter.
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
    text = "".join(map(_written, _elements(re.sub(r"<[/\w]*$", "", output))))
    return re.sub(r"</((?:un)?ordered_list)><\1>", "", text)


def _elements(output: str) -> list[_Element]:
    """A tag inside an element is the page's own text, unless it has a box, or ends the element."""
    found: list[_Element] = []
    inside: list[_Element] = []
    ordered = False
    for match in re.finditer(r"<(?!loc_)(/?)(\w+)>((?:<loc_\d+>)*)|<?[^<]*", output):
        closing, name, box = match[1], match[2] or "", _box(match[3] or "")
        is_element, is_group = re.fullmatch(_ELEMENT, name), re.fullmatch(_GROUP, name)
        current = inside[-1] if inside else None
        tag_follows = re.compile(r"\s*(<|$)").match(output, match.end())
        if current and current.name in ("inline", "key_value_region") and name != current.name and not is_group:
            current.content += match[0]
        elif not closing and ((box and not is_group) or (is_element and not current)):
            # A caption or a note interrupts a table. Anything else ends it.
            inside = inside[:1] if name in ("caption", "footnote") and current and current.name == "otsl" else []
            inside.append(_Element(name, box or _PAGE, ordered=ordered))
            found.append(inside[-1])
        elif closing and current and name == current.name:
            inside.pop()
        elif (is_group or (closing and is_element)) and (not current or (tag_follows and current.name != "code")):
            inside, ordered = [], name == "ordered_list" and not closing if is_group else ordered
        elif current:
            current.content += match[0]
        elif match[0].strip() and not name:
            found.append(_Element("text", _PAGE, match[0]))
            inside = [found[-1]]
    return found


def _box(tags: str) -> str:
    """Four coordinates, on the page, and in order."""
    numbers = [min(int(number[:4]), GRID) for number in re.findall(r"\d+", tags)[:4]]
    if len(numbers) < 4:
        return ""
    (left, right), (top, bottom) = sorted(numbers[::2]), sorted(numbers[1::2])
    return "".join(f"<loc_{n}>" for n in (left, top, max(right, left + 1), max(bottom, top + 1)))


def _written(element: _Element) -> str:
    name, box, content = element.name, element.box, re.sub(r"<loc_\d+>", "", element.content)
    picture = ""
    if name in ("picture", "chart"):
        picture, content = f"<picture>{box}</picture>", re.sub(rf"(?!{_CELL}|<nl>)</?\w+>", "", content)
    if name in ("otsl", "document_index", "picture", "chart") and re.search(_CELL, content):
        return f"{picture}<otsl>{box}{_squared(content)}</otsl>"
    if name in ("inline", "key_value_region"):
        content = re.sub(r"(?s)<formula>\s*(.*?)\s*</formula>", r" $\1$ ", content)
        content = " ".join(re.sub(rf"</?(?:{_ELEMENT}|(?:key|value|link)_\d+|_\w+_)>", " ", content).split())
    name = name if re.fullmatch(_TEXTS, name) else "text"
    # Code begins with its language.
    content = re.sub(r"<(?!_[^<>\s]+_>)|(?<=.)<" if name == "code" else "<", BRACKET, content.strip(), flags=re.DOTALL)
    text = f"<{name}>{box}{content}</{name}>"
    kind = "ordered_list" if element.ordered else "unordered_list"
    return picture + (f"<{kind}>{text}</{kind}>" if name == "list_item" else text)


def _squared(content: str) -> str:
    """Rows of one length, each with its end, and with every empty cell marked as such."""
    rows = []
    for row in content.split("<nl>"):
        _, *parts = re.split(f"({_CELL})", row)
        cells = [(tag, text.strip().replace("<", BRACKET)) for tag, text in zip(parts[::2], parts[1::2], strict=True)]
        rows.append([f"<fcel>{text}" if text else tag if tag[1] in "lux" else "<ecel>" for tag, text in cells])
    width = max(map(len, rows))
    return "".join("".join(row) + "<ecel>" * (width - len(row)) + "<nl>" for row in rows if row)
