"""Gives a document's headings their levels: by its bookmarks or tags, then by their numbers, then by their fonts."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from triptych.text.markdown import to_plain
from triptych.text.page import Block, HeadingFont, Page

_MAX_LEVEL = 6
_MAX_COVER_BLOCKS = 8
_NUMBER = re.compile(
    r"(?P<word>(?i:part|chapter|section|article|appendix|annex|teil|kapitel|anhang|chapitre|capítulo))"
    r" (?:\d+|[IVX]+|[A-Z])\b(?!\.\d)"
    r"|第[\d一二三四五六七八九十百]+(?P<unit>[编章节節条])"
    r"|(?P<decimal>(?:\d{1,2}|[A-Z](?=\.\d))(?:\.\d{1,2})*)[.)]?\s"
    r"|(?P<letters>[IVX]+|[A-Z])[.)]\s"
    r"|\(?(?P<small>[a-z])\)\s"
)


@dataclass
class Heading:
    """`position` is its block's on the page. `own_level` was judged from that page alone."""

    page: int
    position: int
    text: str
    own_level: int
    font: HeadingFont | None
    # From a bookmark or a tag, or 0.
    stated_level: int = 0
    # The kind of number that it has, such as "roman", and the number of parts in a decimal one.
    numbering: str = ""
    depth: int = 1
    level: int = 0


def find_headings(page: Page) -> Iterator[Heading]:
    """A paragraph or a list item is a heading too, if it is all that a bookmark says."""
    bookmarks = [(_key(bookmark.title), bookmark.level) for bookmark in page.bookmarks]
    stated: dict[int, int] = {}
    for labels in (("title", "heading"), ("text", "list_item")):
        for position, block in enumerate(page.blocks):
            if bookmarks and block.label in labels and not block.continues and len(block.text) < 300:
                key = _key(to_plain(block.text))
                if match := next((each for each in bookmarks if key and each[0] == key), None):
                    bookmarks.remove(match)
                    stated[position] = match[1]
    for position, block in enumerate(page.blocks):
        if position in stated or (block.label in ("title", "heading") and block.text.strip()):
            own_level = block.mark.count("#") or _MAX_LEVEL
            tagged_level = own_level if block.font and block.font.is_tagged else 0
            text = " ".join(to_plain(heading_text(block)).split())
            yield Heading(page.index, position, text, own_level, block.font, stated.get(position, tagged_level))


def heading_text(block: Block) -> str:
    is_numbered_item = block.label == "list_item" and block.mark != "-"
    return f"{block.mark} {block.text}" if is_numbered_item else block.text


def assign_levels(headings: list[Heading]) -> None:
    """Sets each `level`. A title has level 1, and the sections under it begin at 2."""
    _read_numbers(headings)
    cover = _cover_headings(headings)
    for heading in cover:
        heading.level = 1 if heading is cover[0] else 2
    top = 2 if cover else 1
    body = [heading for heading in headings if not heading.level]
    stated = [heading for heading in body if heading.stated_level]
    shift = top - min((heading.stated_level for heading in stated), default=top)
    # The level that each style has had, first among the headings whose level is stated.
    levels = {_style(heading): heading.stated_level + shift for heading in reversed(stated)}
    open_sections: list[Heading] = []
    section_level = 0
    for heading in body:
        parents = list(open_sections)
        while parents and not _is_above(parents[-1], heading):
            parents.pop()
        by_font = parents[-1].level + 1 if parents else top
        if heading.stated_level:
            level = heading.stated_level + shift
        elif heading.depth > 1:
            level = (section_level or top) + heading.depth - 1
        elif heading.numbering:
            level = levels.get(_style(heading), by_font)
        else:
            level = max(levels.get(_style(heading), 0), by_font)
        heading.level = min(level, _MAX_LEVEL)
        if heading.numbering:
            levels.setdefault(_style(heading), level)
        if heading.numbering in ("decimal", "chapter", "appendix") and heading.depth == 1:
            section_level = level
        open_sections = [*(each for each in open_sections if each.level < heading.level), heading]


def _cover_headings(headings: list[Heading]) -> list[Heading]:
    """The title, and other headings beside it whose font no section has. It is empty without a title."""
    fonts = Counter(map(_rank, headings))
    opening = []
    for heading in headings:
        if heading.page != headings[0].page or heading.numbering or fonts[_rank(heading)] > 1:
            break
        opening.append(heading)
    if not opening:
        return []
    title = max(opening, key=_rank)
    others = [heading for heading in headings if heading is not title]
    if not all(_is_larger(title, other) for other in others):
        return []
    if title.stated_level and any(0 < other.stated_level <= title.stated_level for other in others):
        return []
    rest = [each for each in opening if each is not title and not each.stated_level]
    # On a cover page, the other headings are a subtitle or an author. Elsewhere, only those above the title are.
    following = headings[len(opening) :]
    opens_next_page = len(following) > 2 and following[0].page != title.page and following[0].position < 2
    is_cover_page = opens_next_page and all(each.position < _MAX_COVER_BLOCKS for each in opening)
    return [title, *(each for each in rest if is_cover_page or each.position < title.position)]


def _read_numbers(headings: list[Heading]) -> None:
    last_letter = ""
    for heading in headings:
        number = _NUMBER.match(heading.text)
        if not number:
            continue
        if number["decimal"]:
            heading.numbering = "decimal"
            heading.depth = number["decimal"].count(".") + 1
        elif letters := number["letters"]:
            # "I." is a letter after "H.", and otherwise a Roman numeral.
            follows = len(letters) == 1 and last_letter == chr(ord(letters) - 1)
            heading.numbering = "roman" if letters[0] in "IVX" and not follows else "letter"
            last_letter = letters if heading.numbering == "letter" else ""
        else:
            heading.numbering = (number["word"] or number["unit"] or "small letter").lower()


def _is_above(earlier: Heading, heading: Heading) -> bool:
    """Whether the heading could be inside the earlier one's section. In one font, a new kind of number goes deeper."""
    if _is_larger(earlier, heading):
        return True
    if _is_larger(heading, earlier) or heading.numbering in ("appendix", "annex", "anhang"):
        return False
    return bool(earlier.numbering and heading.numbering) and earlier.numbering != heading.numbering


def _is_larger(one: Heading, other: Heading) -> bool:
    return _rank(one) > _rank(other) if one.font and other.font else one.own_level < other.own_level


def _rank(heading: Heading) -> tuple[float, ...]:
    """A model gives no font, so its own level stands for one."""
    font = heading.font
    if not font:
        return (-heading.own_level,)
    is_capitals = heading.text.isupper() and sum(map(str.isalpha, heading.text)) > 5
    return font.size, font.is_bold, is_capitals, not font.is_italic


def _style(heading: Heading) -> tuple[object, ...]:
    font = heading.font
    return heading.numbering, heading.depth, font.size if font else None, None if heading.numbering else _rank(heading)


def _key(text: str) -> str:
    """A bookmark may have its heading's number or not, and other spaces and capitals."""
    text = unicodedata.normalize("NFKC", text).strip()
    number = _NUMBER.match(text)
    without_number = text[number.end() :] if number else text
    return re.sub(r"[\W_]", "", without_number).casefold() or text.casefold()
