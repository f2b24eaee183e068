"""A LaTeX `tabular` as cells with their spans."""

import re
from dataclasses import replace
from itertools import accumulate

from triptych.text.page import Cell

_MOST_SPAN = 200
_RULES = r"\\(?:hline|toprule|midrule|bottomrule|(?:cline|cmidrule(?:\([a-z]*\))?)\{[^}]*\})"
_STYLES = r"\\(?:textbf|textit|emph|underline|texttt|textsc|text|makecell(?:\[\w*\])?|shortstack(?:\[\w*\])?)(?=\{)"


def read_tabular(latex: str) -> tuple[Cell, ...]:
    """It may be cut off anywhere. As in LaTeX, a cell that `\\multirow` covers is written, and empty."""
    cells: list[Cell] = []
    above: dict[int, int] = {}  # for each column, the last cell that reached down into it
    rows = [row for row in _split(_body(latex)) if len(row) > 1 or row[0]]
    for row, sources in enumerate(rows):
        column = 0
        for source in sources:
            text, down, across = _spans(source)
            over = cells[above[column]] if column in above else None
            covered = over is not None and over.row + over.rows > row
            if over and covered and text:
                # The model has put something here after all, so the span ends above it.
                cells[above[column]] = replace(over, rows=row - over.row)
            if text or not covered:
                cells.append(Cell(_plain(text), row, column, min(down, len(rows) - row), across))
                above |= dict.fromkeys(range(column, column + across), len(cells) - 1)
            column += across
    return tuple(cells)


def table_end(text: str, start: int) -> int:
    """Where the table that begins at `start` ends, or the text if it does not."""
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
    """Rows of cells. A separator inside braces or an inner environment is none."""
    tokens = re.findall(r"(?s)\\\\(?:\[[\d.]+\w\w\])?|\\(?:begin|end)\b|\\.|.", re.sub(_RULES, "", body))
    # A brace that is never closed is text.
    steps, opened = [0] * len(tokens), []
    for place, token in enumerate(tokens):
        if token in ("{", r"\begin"):
            opened.append(place)
        elif token in ("}", r"\end") and opened:
            steps[opened.pop()], steps[place] = 1, -1
    rows = [[""]]
    for token, depth in zip(tokens, accumulate(steps), strict=True):
        if depth == 0 and token == "&":
            rows[-1].append("")
        elif depth == 0 and token.startswith("\\\\"):
            rows.append([""])
        else:
            rows[-1][-1] += token
    return [[cell.strip() for cell in row] for row in rows]


def _spans(source: str) -> tuple[str, int, int]:
    spans = {"row": 1, "column": 1}
    while match := re.match(r"\\multi(row|column)(?:\[\w*\])?\{\s*(\d{1,9})\s*\}\*?", source):
        spans[match[1]] = min(max(int(match[2]), 1), _MOST_SPAN)
        rest = source[match.end() :] if match[0].endswith("*") else _group(source[match.end() :])[1]
        source = "".join(_group(rest)).strip()
    return source, spans["row"], spans["column"]


def _group(text: str) -> tuple[str, str]:
    """The inside of the braces that `text` begins with, and the rest."""
    text, depth = text.lstrip(), 0
    if not text.startswith("{"):
        return "", text
    for match in re.finditer(r"\\.|[{}]", text):
        depth += (match[0] == "{") - (match[0] == "}")
        if not depth:
            return text[1 : match.start()], text[match.end() :]
    return text[1:], ""


def _plain(source: str) -> str:
    source = re.sub(r"(?s)\\begin\{tabular\}.*", lambda inner: _body(inner[0]), source)
    while style := re.search(_STYLES, source):
        source = source[: style.start()] + "".join(_group(source[style.end() :]))
    source = re.sub(r"\*\*(.+?)\*\*", r"\1", re.sub(r"\s*(?:\\\\|<br>)\s*", "\n", source))
    source = re.sub(r"<su([pb])>(.*?)</su\1>", lambda m: f"${'^' if m[1] == 'p' else '_'}{{{m[2]}}}$", source)
    source = re.sub(r"\\\(\s*(.*?)\s*\\\)", r"$\1$", source)
    return re.sub(r"((?<!\\)\$[^$]*[^\\$]\$)|\\([&%$#_{}*|])", lambda m: m[1] or m[2], source).strip()
