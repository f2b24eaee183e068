"""Reads words, headings and tables from any parser's Markdown, whatever its dialect."""

import html
import re
import unicodedata
from itertools import groupby

from benchmarks.corpus.page import Cell

# A token is a run of letters, or a number with its separators. So "m2", "m²" and "m<sup>2</sup>" are equal.
TOKEN = re.compile(r"\d+(?:[.,'\u2019]\d+)*|[^\W\d_]+")
FRACTION = re.compile("[¼-¾⅐-⅞]")
HIDDEN = re.compile(r"<!--.*?-->|!\[[^\]]*\]\([^)]*\)|\$\$.*?\$\$|^ *```\w* *$", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\[((?:[^\[\]]|\[[^\[\]]*\])*)\]\([^)\s]*\)")
EMPHASIS = re.compile(r"</?(?:b|i|u|s|em|strong|mark|code|span|a)(?: [^<>]*)?>|[*`]|~~")
TAG = re.compile(r"</?(?:sup|sub|br|p|div|img|table|thead|tbody|tfoot|caption|t[rdh]|[uo]l|li|pre)\b[^<>]*>")
LIST_MARKER = re.compile(r"^[ \t>]*(?:[-+•] +)?(?:\d{1,2}|[a-z])[.)] +", re.MULTILINE)
HEADING = re.compile(r"^ {0,3}#{1,6} +(.*)", re.MULTILINE)
DELIMITER_ROW = re.compile(r"[\s|]*:?-+:?\s*(\|\s*:?-+:?\s*)*[\s|]*")


def tokens(text: str) -> list[str]:
    text = FRACTION.sub(r" \g<0> ", text)
    # PDFium marks a hyphen at the end of a line with U+0002 or U+FFFE.
    text = re.sub("[\u00ad\u200b\x02\ufffe]", "", text)
    text = unicodedata.normalize("NFKC", text).casefold()
    return [token.replace("\u2019", "'") for token in TOKEN.findall(text)]


def without_markup(markdown: str) -> str:
    text = LINK.sub(r"\1", HIDDEN.sub(" ", markdown))
    text = re.sub(r"\$[\^_]\{([^{}]*)\}\$", r" \1 ", text)
    text = TAG.sub(" ", EMPHASIS.sub("", text))
    return html.unescape(re.sub(r"\\([^\w\s]|_)", r"\1", text))


def words(markdown: str) -> list[str]:
    return tokens(LIST_MARKER.sub("", without_markup(markdown)))


def headings(markdown: str) -> list[str]:
    prose = re.sub(r"^```.*?^```", "", markdown, flags=re.DOTALL | re.MULTILINE)
    return [without_markup(text) for text in HEADING.findall(prose)]


def pipe_tables(markdown: str) -> list[list[Cell]]:
    found = []
    for has_pipes, group in groupby(markdown.splitlines(), lambda line: "|" in line):
        lines = list(group)
        rows = [line for line in lines if not DELIMITER_ROW.fullmatch(line)]
        if has_pipes and len(rows) < len(lines):
            split = [re.split(r"(?<!\\)\|", line.strip().removeprefix("|")) for line in rows]
            found.append([Cell(without_markup(t), r, c) for r, row in enumerate(split) for c, t in enumerate(row)])
    return found


def span(attributes: str, name: str) -> int:
    match = re.search(rf"{name}\s*=\s*[\"']?(\d+)", attributes)
    return max(1, int(match[1])) if match else 1


def slots(cell: Cell) -> list[tuple[int, int]]:
    """Returns each row and column that the cell covers."""
    return [(cell.row + down, cell.column + right) for down in range(cell.rowspan) for right in range(cell.colspan)]


def html_table(source: str) -> list[Cell]:
    cells = []
    taken: set[tuple[int, int]] = set()
    for row, line in enumerate(re.split(r"<tr\b[^>]*>", source)[1:]):
        column = 0
        for attributes, text in re.findall(r"<t[dh]\b([^>]*)>(.*?)</t[dh]>", line, re.DOTALL):
            while (row, column) in taken:
                column += 1
            cells.append(
                Cell(without_markup(text), row, column, span(attributes, "rowspan"), span(attributes, "colspan"))
            )
            taken.update(slots(cells[-1]))
    return cells


def tables(markdown: str) -> list[list[Cell]]:
    sources = re.findall(r"<table\b.*?</table>", markdown, re.DOTALL)
    return pipe_tables(markdown) + [html_table(source) for source in sources]
