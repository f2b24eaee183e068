"""Joins the paragraphs, lists and tables that a page break has cut, and binds captions to their figures."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from triptych.documents.layout import pixel_box
from triptych.documents.whole import tables
from triptych.documents.whole.elements import Element, Place
from triptych.text.page import Block, Page

_SENTENCE_END = re.compile(r"[.!?:。！？؟][\"'”’)\]]*(<sup>.*</sup>)?$")  # noqa: RUF001
_TABLE_CAPTION = re.compile(r"(?i)\W?(tab|表|표)")
_FLOATS = ("picture", "table", "caption")
_MARGINS = ("header", "footer")
# As shares of the page. A list's items at one depth begin this close, and no page's text ends higher than that.
_SAME_INDENT = 0.012
_MIN_BOTTOM = 0.6


def body_bottom(page: Page) -> float:
    """Where the page's text ends, as a share of its height."""
    return max((block.box[3] for block in page.blocks if block.label not in _MARGINS), default=0.0)


def join_pages(pages: Iterable[Page], bottom: float) -> Iterator[Element]:
    """`bottom` is where a full page's text ends. An element is held only for as long as it may still go on."""
    held: list[Element] = []
    previous: Page | None = None
    for page in pages:
        elements = _page_elements(page)
        last = next((each for each in reversed(held) if each.label != "footnote"), None)
        if last and previous and previous.index == page.index - 1 and not page.is_whole:
            elements = _continue(last, previous, elements, bottom)
            _align_lists(held, elements)
        held += elements
        _bind_captions(held, len(held) - len(elements))
        # The page's last element stays, with its list or its caption, and so do the footnotes after it.
        open_at = max((index for index, each in enumerate(held) if each.label != "footnote"), default=0)
        while open_at and (
            held[open_at].is_bound or (held[open_at].label == "list_item" and held[open_at].first.depth)
        ):
            open_at -= 1
        if not any(block.label not in _MARGINS for block in page.blocks):
            open_at = len(held)
        yield from held[:open_at]
        held = held[open_at:]
        if page.status == "failed":
            comment = Block("text", (0, 0, 1, 1), f"<!-- page {page.index} failed -->")
            yield Element(comment, comment, [], _text=comment.text)
        previous = page
    yield from held


def _page_elements(page: Page) -> list[Element]:
    elements: list[Element] = []
    for block in page.blocks:
        has_content = block.mark if block.label == "picture" else block.text or block.cells
        if block.label in _MARGINS or not has_content:
            continue
        assert page.page_info
        place = Place(page.index, *pixel_box(block.box, page.page_info))
        if block.continues and elements and elements[-1].label in ("text", "list_item") and not block.cells:
            elements[-1].add_text(block, place)
        else:
            elements.append(Element.of(block, place))
    return elements


def _continue(last: Element, previous: Page, elements: list[Element], bottom: float) -> list[Element]:
    """Moves into `last` what goes on with it, and returns the rest."""
    if last.label == "table" and last.last.cells:
        says_so = len(elements) > 1 and _says_continued(elements[0])
        rest = elements[says_so:]
        if rest and rest[0].label == "table":
            box = last.last.box
            row_height = (box[3] - box[1]) / tables.num_rows(last.last)
            # A writer's program may carry two rows over, so that neither is alone.
            fills_page = body_bottom(previous) > max(bottom - 2.5 * row_height, _MIN_BOTTOM)
            if tables.continues(last.first, last.last, rest[0].first, fills_page, says_so):
                last.add_rows(rest[0].first, rest[0].parts[0].place)
                return rest[1:]
    elif last.label in ("text", "list_item"):
        # A figure or a table at the top of the page may interrupt the sentence.
        index = next((index for index, each in enumerate(elements) if each.label not in _FLOATS), None)
        is_full = body_bottom(previous) > max(bottom - 0.06, _MIN_BOTTOM)
        if index is not None and _runs_on(last.last, elements[index].first, is_full and index == 0):
            following = elements[index]
            text = following.block.text
            for part in following.parts:
                last.add_text(replace(following.last, text=text[part.start : part.end].rstrip()), part.place)
            return elements[:index] + elements[index + 1 :]
    return elements


def _says_continued(element: Element) -> bool:
    text = element.first.text
    return element.label in ("caption", "text") and len(text) < 150 and bool(tables.CONTINUED.search(text))


def _runs_on(last: Block, block: Block, is_full: bool) -> bool:
    """Without a small letter to show it, a sentence goes on only from a long paragraph that fills its page."""
    if block.label != "text" or _SENTENCE_END.search(last.text):
        return False
    is_long = len(last.text.encode()) > 70 and "\n" not in last.text
    is_open = last.text[-1] in ",;-" or (last.text[-1].isalpha() and not last.text[-1].isupper())
    if block.text[0].islower():
        return is_full or is_long or last.text[-1] in ",-"
    return is_full and is_long and is_open and last.label == "text"


def _align_lists(held: list[Element], elements: list[Element]) -> None:
    """A page counts a list's depths from its own first item, which may be inside an item of the page before."""
    open_items = [each.first for each in held if each.label != "footnote"]
    if not open_items or open_items[-1].label != "list_item":
        return
    depths = {item.box[0]: item.depth for item in open_items if item.label == "list_item"}
    for element in elements:
        if element.label != "list_item":
            return
        left = element.first.box[0]
        outer = [depth + (left - edge > _SAME_INDENT) for edge, depth in depths.items() if edge < left + _SAME_INDENT]
        if left - max(depths) > 6 * _SAME_INDENT:
            return  # It is in another column.
        element.first = replace(element.first, depth=max(outer, default=0))
        depths[left] = element.first.depth


def _bind_captions(elements: list[Element], start: int) -> None:
    """A figure's caption is usually under it, and a table's above it. Those before `start` have been looked at."""
    for index in range(max(start - 1, 0), len(elements)):
        caption = elements[index]
        if caption.label != "caption" or caption.caption is not None:
            continue
        before = index - 1
        while before > 0 and _is_label(elements, before):
            before -= 1
        is_for_table = bool(_TABLE_CAPTION.match(caption.first.text))
        sides = [index + 1, before] if is_for_table else [before, index + 1]
        free = [side for side in sides if 0 <= side < len(elements) and elements[side].caption is None]
        owners = [side for side in free if elements[side].label in ("picture", "table")]
        owners.sort(key=lambda side: (elements[side].label == "table") != is_for_table)
        if owners:
            caption.caption = caption.first.text
            elements[owners[0]].caption = caption.first.text
            for bound in elements[min(owners[0], index) + 1 : max(owners[0], index) + 1]:
                bound.is_bound = True


def _is_label(elements: list[Element], index: int) -> bool:
    """Whether it is text that lies on the last picture before it."""
    element = elements[index]
    picture = next((each for each in reversed(elements[:index]) if each.label != "text"), None)
    if element.label != "text" or not picture or picture.label != "picture":
        return False
    left, top, right, bottom = picture.first.box
    box = element.first.box
    is_on_page = picture.parts[0].place.page == element.parts[0].place.page
    return is_on_page and left <= (box[0] + box[2]) / 2 <= right and top <= (box[1] + box[3]) / 2 <= bottom
