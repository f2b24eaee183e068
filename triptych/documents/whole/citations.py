"""Finds where each value that a model extracted stands in the document."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Any

from triptych.documents.whole.elements import Element, Place
from triptych.documents.whole.tables import rows_of
from triptych.text.markdown import to_plain

# A sign, the whole part with any thousands separators, and the decimals: with a point, and with a comma.
_NUMERALS = [
    re.compile(
        rf"(?<![\w.,])(?P<sign>[-\u2212(][$€£]?)?(?P<whole>\d{{1,3}}(?:[{groups}'\u2019]\d{{3}})+|\d+)"
        rf"(?:[{point}](?P<decimals>\d+))?(?![.,]?\d)"
    )
    for groups, point in ((",", "."), (".", ","), (" ", ".,"))
]
_MONTHS = "january february march april may june july august september october november december"
# A value begins and ends where a word or a number does. Scripts without spaces have no such edges.
_LETTER = "[0-9a-z\u00c0-\u052f]"


@dataclass
class _Value:
    """`hints` are the words of its key. Of several places, the first with most of those wins."""

    path: str
    value: Any
    pattern: re.Pattern[str] | None
    hints: set[str]
    score: int = -1
    places: list[Place] = field(default_factory=list)


def cite(annotation: Any, elements: Iterable[Element]) -> list[dict[str, Any]]:
    """An entry for each string and number. `path` is a JSON pointer. One that the document lacks is not `found`."""
    values = [_Value(path, value, _pattern(value), _hints(path)) for path, value in _leaves(annotation, "")]
    for element in elements if values else ():
        for text, places in _passages(element):
            numbers = _numbers(text)
            for each in values:
                if each.score == len(each.hints):
                    continue
                is_there = each.pattern.search(text) if each.pattern else Decimal(str(each.value)) in numbers
                if is_there and (score := sum(hint in text for hint in each.hints)) > each.score:
                    each.score = score
                    each.places = places
    return [_entry(each) for each in values]


def _entry(value: _Value) -> dict[str, Any]:
    return {
        "path": value.path,
        "value": value.value,
        "found": bool(value.places),
        "pages": sorted({place.page for place in value.places}),
        "boxes": [place._asdict() for place in value.places],
    }


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}")
    elif value is not None and not isinstance(value, bool) and str(value).strip():
        yield path, value


def _passages(element: Element) -> Iterator[tuple[str, list[Place]]]:
    """A table's rows, or a paragraph's blocks and then all of it. A figure's description is not the document's."""
    block = element.block
    if block.cells:
        for index, row in enumerate(rows_of(block)):
            yield _normal(" | ".join(cell.text for cell in row)), element.places(index, index + 1)
    elif block.label != "picture" and element.parts:
        for part in element.parts:
            yield _normal(to_plain(block.text[part.start : part.end])), [part.place]
        if len(element.parts) > 1:
            yield _normal(to_plain(block.text)), element.places()


def _pattern(value: Any) -> re.Pattern[str] | None:
    """It is None for a number. A line break may stand for a comma, and a date may be written in the usual ways."""
    if not isinstance(value, str):
        return None
    forms = [",? ".join(re.escape(word.removesuffix(",") or word) for word in _normal(value).split())]
    if re.fullmatch(r"\d{4}-\d\d-\d\d", value):
        with suppress(ValueError):
            forms.append(_date_pattern(date.fromisoformat(value)))
    edges = (
        rf"(?:(?<!{_LETTER})|(?!{_LETTER}))(?:(?<!\d[.,])|(?!\d))",
        rf"(?:(?!{_LETTER})|(?<!{_LETTER}))(?!(?<=\d)[.,]\d)",
    )
    return re.compile(f"{edges[0]}(?:{'|'.join(forms)}){edges[1]}")


def _date_pattern(when: date) -> str:
    name = _MONTHS.split()[when.month - 1]
    day = f"0?{when.day}(?:st|nd|rd|th)?"
    month = f"(?:0?{when.month}|{name}|{name[:3]})"
    gap = "[-./, ]{1,2}"
    return f"(?:{day}{gap}{month}|{month}{gap}{day}){gap}{when.year}|{when.year}{gap}{month}{gap}{day}"


def _numbers(text: str) -> set[Decimal]:
    """Brackets may mean a negative amount or nothing, and so may a hyphen, so such a number counts with both signs."""
    numbers = set()
    for match in (match for pattern in _NUMERALS for match in pattern.finditer(text)):
        digits = re.sub(r"\D", "", match["whole"])
        number = Decimal(f"{digits}.{match['decimals'] or 0}")
        numbers |= {number, number.copy_negate()} if match["sign"] else {number}
    return numbers


def _hints(path: str) -> set[str]:
    key = next((part for part in reversed(path.split("/")) if not part.isdigit()), "")
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]{3,}", key)}


def _normal(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(text.translate(str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")).split())
