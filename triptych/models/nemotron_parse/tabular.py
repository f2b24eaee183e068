"""Reads a LaTeX `tabular` as cells with their spans."""

import re
from dataclasses import replace
from itertools import accumulate

from triptych.text.page import Cell

_MAX_SPAN = 200
_RULES = r"\\(?:hline|toprule|midrule|bottomrule|(?:cline|cmidrule(?:\([a-z]*\))?)\{[^}]*\})"
_STYLES = r"\\(?:textbf|textit|emph|underline|texttt|textsc|text|makecell(?:\[\w*\])?|shortstack(?:\[\w*\])?)(?=\{)"


def read_tabular(latex: str) -> tuple[Cell, ...]:
    """The table may be cut off anywhere. As in LaTeX, a cell that `\\multirow` covers is there, but empty."""
    cells: list[Cell] = []
    # For each column, this has the index of the last cell that reached into it.
    above: dict[int, int] = {}
    rows = [row for row in _split(_body(latex)) if len(row) > 1 or row[0]]
    for row, sources in enumerate(rows):
        column = 0
        for source in sources:
            text, row_span, column_span = _spans(source)
            upper = cells[above[column]] if column in above else None
            covered = upper is not None and upper.row + upper.rows > row
            if upper and covered and text:
                # The model has put something here after all, so the span ends above it.
                cells[above[column]] = replace(upper, rows=row - upper.row)
            if text or not covered:
                cells.append(Cell(_plain(text), row, column, min(row_span, len(rows) - row), column_span))
                above |= dict.fromkeys(range(column, column + column_span), len(cells) - 1)
            column += column_span
    return tuple(cells)


def table_end(text: str, start: int) -> int:
    """Where the table that begins at `start` ends. A table that is not closed ends with the text."""
    depth = 0
    for match in re.compile(r"\\(begin|end)\{tabular\}").finditer(text, start):
        depth += 1 if match[1] == "begin" else -1
        if not depth:
            return match.end()
    return len(text)


def _body(latex: str) -> str:
    if begin := re.search(r"\\begin\{tabular\}(?:\[\w*\])?", latex):
        latex = _group(latex[begin.end() :])[1]
    return re.sub(r"\\end\{tabular\}\s*$", "", latex)


def _split(body: str) -> list[list[str]]:
    """Splits a table into rows of cells. Separators inside braces or an inner environment do not count."""
    tokens = re.findall(r"(?s)\\\\(?:\[[\d.]+\w\w\])?|\\(?:begin|end)\b|\\.|.", re.sub(_RULES, "", body))
    # A brace that is never closed is text.
    depth_changes = [0] * len(tokens)
    opened = []
    for index, token in enumerate(tokens):
        if token in ("{", r"\begin"):
            opened.append(index)
        elif token in ("}", r"\end") and opened:
            depth_changes[opened.pop()] = 1
            depth_changes[index] = -1
    rows = [[""]]
    for token, depth in zip(tokens, accumulate(depth_changes), strict=True):
        if depth == 0 and token == "&":
            rows[-1].append("")
        elif depth == 0 and token.startswith("\\\\"):
            rows.append([""])
        else:
            rows[-1][-1] += token
    return [[cell.strip() for cell in row] for row in rows]


def _spans(source: str) -> tuple[str, int, int]:
    """A cell's content, row span and column span."""
    spans = {"row": 1, "column": 1}
    while match := re.match(r"\\multi(row|column)(?:\[\w*\])?\{\s*(\d{1,9})\s*\}\*?", source):
        spans[match[1]] = min(max(int(match[2]), 1), _MAX_SPAN)
        rest = source[match.end() :] if match[0].endswith("*") else _group(source[match.end() :])[1]
        source = "".join(_group(rest)).strip()
    return source, spans["row"], spans["column"]


def _group(text: str) -> tuple[str, str]:
    """The inside of the braces that `text` begins with, and the rest."""
    text = text.lstrip()
    depth = 0
    if not text.startswith("{"):
        return "", text
    for match in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            return text[1 : match.start()], text[match.end() :]
    return text[1:], ""


def _plain(source: str) -> str:
    """A cell's text without LaTeX's styles and escapes. Formulas stay, between dollar signs."""
    source = re.sub(r"(?s)\\begin\{tabular\}.*", lambda inner: _body(inner[0]), source)
    while style := re.search(_STYLES, source):
        source = source[: style.start()] + "".join(_group(source[style.end() :]))
    source = re.sub(r"\*\*(.+?)\*\*", r"\1", re.sub(r"\s*(?:\\\\|<br>)\s*", "\n", source))
    source = re.sub(r"<su([pb])>(.*?)</su\1>", lambda m: f"${'^' if m[1] == 'p' else '_'}{{{m[2]}}}$", source)
    source = re.sub(r"\\\(\s*(.*?)\s*\\\)", r"$\1$", source)
    return re.sub(r"((?<!\\)\$[^$]*[^\\$]\$)|\\([&%$#_{}*|])", lambda m: m[1] or m[2], source).strip()
