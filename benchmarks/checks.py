"""Checks on a page's Markdown, in olmOCR-bench's format. Formulas are compared as text, where it renders them."""

import re
import unicodedata
from typing import Any

_NEIGHBOURS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}


def passes(check: dict[str, Any], markdown: str) -> bool:
    """Matches are exact, but for spaces, emphasis and escapes: `max_diffs` is not used."""
    if check["type"] == "table":
        return any(_in_table(check, table) for table in _tables(markdown))
    if check["type"] == "math":
        return _formula(check["math"]) in _formula(markdown)
    text = _plain(markdown)
    if check["type"] in ("baseline", "no_text"):
        return len(re.sub(r"!\[.*?\]\(.*?\)|\W", "", text)) <= check.get("max_length", 0)
    if check["type"] == "order":
        return 0 <= text.find(_plain(check["before"])) < text.rfind(_plain(check["after"]))
    if check["type"] not in ("present", "absent"):
        raise ValueError(f"checks of type {check['type']} are not supported")
    first, last = check.get("first_n"), check.get("last_n")
    if first or last:
        text = text[: first or 0] + (text[-last:] if last else "")
    fold = str if check.get("case_sensitive", True) else str.casefold
    return (fold(_plain(check["text"])) in fold(text)) == (check["type"] == "present")


def _plain(text: str) -> str:
    return " ".join(re.sub(r"[\\*]|</?[bi]>", "", unicodedata.normalize("NFKC", text)).split())


def _formula(text: str) -> str:
    return re.sub(r"\\left|\\right|\\[,;! ]|[\s{}]", "", text)


def _tables(markdown: str) -> list[list[list[str]]]:
    """Pipe tables and HTML ones. A cell that spans columns stands in each."""
    tables = [
        [[_plain(cell) for cell in row.split("|")[1:-1]] for row in table.splitlines() if set(row) - set("|-: ")]
        for table in re.findall(r"(?:^\|.*\n?)+", markdown, re.M)
    ]
    for table in re.findall(r"<table.*?</table>", markdown, re.S):
        rows = [re.findall(r'<t[dh](?:[^>]*colspan="(\d+)")?[^>]*>(.*?)</t[dh]>', row) for row in table.split("</tr>")]
        tables.append([[_plain(cell) for span, cell in row for _ in range(int(span or 1))] for row in rows])
    return tables


def _in_table(check: dict[str, Any], table: list[list[str]]) -> bool:
    cells = {(r, c): cell for r, row in enumerate(table) for c, cell in enumerate(row)}
    for (r, c), cell in cells.items():
        around = {name: [cells.get((r + down, c + across))] for name, (down, across) in _NEIGHBOURS.items()}
        around |= {"top_heading": [cells.get((above, c)) for above in range(r)], "left_heading": table[r][:c]}
        if cell == _plain(check["cell"]) and all(
            _plain(check[k]) in near for k, near in around.items() if check.get(k)
        ):
            return True
    return False
