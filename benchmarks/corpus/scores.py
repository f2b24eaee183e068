"""Scores one page of Markdown against its ground truth. Case, punctuation and signs are not compared."""

from collections import Counter
from itertools import pairwise
from typing import Any

from benchmarks.corpus.markdown import headings, slots, tables, tokens, without_markup, words
from benchmarks.corpus.page import Cell

Truth = dict[str, Any]
FORMS = ("address", "fields")
# A block is found by this many characters at its start and at its end.
ANCHOR_LENGTH = 30


def f1(matched: int, expected: int, found: int) -> float:
    return 2 * matched / (expected + found) if expected + found else 1.0


def key(text: str) -> str:
    """Drops spaces and hyphens, so that a bad line break costs only in the text score."""
    return "".join(tokens(text))


def pieces(block: Truth) -> list[str]:
    """Returns the cells or lines of a block that belong to the body."""
    if block["type"] == "formula":
        return []
    if block["type"] == "table":
        return [cell["text"] for cell in block["cells"]]
    return block["text"].split("\n")


def body_tokens(truth: Truth) -> list[str]:
    return [token for block in truth["blocks"] for piece in pieces(block) for token in tokens(piece)]


def optional_tokens(truth: Truth) -> list[str]:
    """Returns what is visible, but counts neither for nor against a parser."""
    texts = [truth.get("header", ""), truth.get("footer", "")]
    for block in truth["blocks"]:
        texts.append(block.get("label", ""))
        texts += [f"{name} {value}" for name, value in block.get("bars", {}).items()]
    return tokens(" ".join(texts))


def is_in_formula(truth: Truth, token: str) -> bool:
    """Parsers join a formula's symbols in any order, so any short run of them is accepted."""
    formulas = [block for block in truth["blocks"] if block["type"] == "formula"]
    return any(
        (len(token) <= 6 and not Counter(token) - Counter(key(block["text"]))) or token in tokens(block.get("tex", ""))
        for block in formulas
    )


def text_score(truth: Truth, found: list[str]) -> float:
    expected = Counter(body_tokens(truth))
    matched = (expected & Counter(found)).total()
    surplus = Counter(found) - expected - Counter(optional_tokens(truth))
    wrong = sum(count for token, count in surplus.items() if not is_in_formula(truth, token))
    return f1(matched, expected.total(), matched + wrong)


def anchors(block: Truth, page_text: str) -> list[str]:
    """Returns the stretches of a block that occur only once on the page, in order."""
    stretches = []
    for piece in map(key, pieces(block)):
        starts = [*range(0, len(piece) - ANCHOR_LENGTH, ANCHOR_LENGTH), max(0, len(piece) - ANCHOR_LENGTH)]
        stretches += [piece[start : start + ANCHOR_LENGTH] for start in starts]
    return [stretch for stretch in stretches if len(stretch) > 4 and page_text.count(stretch) == 1]


def order_score(truth: Truth, found: list[str]) -> float:
    """A pair is in order if both blocks are found, and the first ends before the second starts.

    A block is found if half of its anchors are. Footnotes, and blocks with no text of their own, are left out.
    """
    page_text = "".join(body_tokens(truth) + optional_tokens(truth))
    text = "".join(found)
    located = []
    for block in truth["blocks"]:
        stretches = anchors(block, page_text)
        if stretches and block["type"] != "footnote":
            positions = [text.find(stretch) for stretch in stretches if stretch in text]
            located.append((block["type"], positions if 2 * len(positions) >= len(stretches) else []))
    in_order = []
    for (first_type, first), (second_type, second) in pairwise(located):
        if not first or not second:
            in_order.append(False)
        elif first_type in FORMS and second_type in FORMS:
            # Side-by-side addresses may be read as one table, whose rows interleave them.
            in_order.append(min(first) < max(second))
        else:
            in_order.append(max(first) < min(second))
    if not in_order:
        return float(all(positions for _, positions in located))
    return sum(in_order) / len(in_order)


def relations(cells: list[Cell]) -> set[tuple[str, str, str]]:
    """Pairs each cell with its nearest non-empty neighbours. A span may be written as repeated cells."""
    grid = {slot: key(cell.text) for cell in cells if key(cell.text) for slot in slots(cell)}
    found = set()
    for direction, axis in (("right", 0), ("down", 1)):
        for first, second in pairwise(sorted(grid, key=lambda slot: (slot[axis], slot))):
            if first[axis] == second[axis] and grid[first] != grid[second]:
                found.add((grid[first], grid[second], direction))
    return found


def form_tokens(truth: Truth) -> set[str]:
    return {token for block in truth["blocks"] if block["type"] in FORMS for token in tokens(block["text"])}


def table_score(truth: Truth, markdown: str) -> float:
    true_tables = [[Cell(**cell) for cell in block["cells"]] for block in truth["blocks"] if block["type"] == "table"]
    found_tables = tables(markdown)
    expected = set().union(*map(relations, true_tables))
    found = set().union(*map(relations, found_tables))
    in_forms = form_tokens(truth)
    excused = {key(cell.text) for cells in found_tables for cell in cells if set(tokens(cell.text)) <= in_forms}
    excused -= {key(cell.text) for cells in true_tables for cell in cells}
    found = {relation for relation in found if not excused.intersection(relation[:2])}
    return f1(len(expected & found), len(expected), len(found))


def heading_score(truth: Truth, markdown: str) -> float:
    """Levels are not compared. A heading's number is optional, and so is a heading such as "Bill to"."""
    blocks = [block for block in truth["blocks"] if block["type"] in ("title", "heading")]
    unnumbered = {key(f"{block.get('label', '')} {block['text']}"): key(block["text"]) for block in blocks}
    expected = Counter(key(block["text"]) for block in blocks)
    optional = {key(pieces(block)[0]) for block in truth["blocks"] if block["type"] == "address"}
    optional |= {"", key(truth.get("header", "")), key(truth.get("footer", ""))}
    texts = [unnumbered.get(text, text) for text in map(key, headings(markdown))]
    found = Counter(text for text in texts if text in expected or text not in optional)
    return f1((expected & found).total(), expected.total(), found.total())


def number_counts(truth: Truth, markdown: str) -> dict[str, float]:
    body = body_tokens(truth)
    expected = Counter(token for token in body if token[0].isdigit())
    visible = {*body, *optional_tokens(truth)}
    unknown = [token for token in words(markdown) if token[0].isdigit() and token not in visible]
    return {
        "numbers": expected.total(),
        "numbers_kept": (expected & Counter(tokens(without_markup(markdown)))).total(),
        "numbers_invented": sum(not is_in_formula(truth, token) for token in unknown),
    }


def score(truth: Truth, markdown: str) -> dict[str, float]:
    """Returns shares from 0 to 1, and three counts. Only a page with a table has `table_cells`."""
    found = words(markdown)
    scores = {"text": text_score(truth, found), "order": order_score(truth, found)}
    if any(block["type"] == "table" for block in truth["blocks"]):
        scores["table_cells"] = table_score(truth, markdown)
    scores["headings"] = heading_score(truth, markdown)
    return scores | number_counts(truth, markdown)
