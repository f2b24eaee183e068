"""Scores heading levels, split tables and chunks on generated documents: python -m benchmarks.whole_documents DIR

It needs `chromium` and `soffice` on the PATH. Tune on the default seeds, and report those of --held-out.
"""

import re
import tempfile
import unicodedata
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pypdfium2
import typer

from benchmarks.corpus.long_documents import LongDocument, describe, render
from triptych.documents.layer.call import ReadTextLayer
from triptych.documents.layout import lay_out
from triptych.documents.whole.bookmarks import ReadBookmarks
from triptych.documents.whole.chunks import chunks
from triptych.documents.whole.document import WholeDocument
from triptych.media.pages.pdfium import Pdf
from triptych.text.page import Page

DEV_SEEDS = range(20)
HELD_OUT_SEEDS = range(2000, 2040)
_DPI = 144
_CHUNK_TOKENS = 256
_KEY = re.compile(r"K\d\d-\d\d\d")


def read_pages(data: bytes) -> list[Page]:
    """From the text layer alone, in this process."""
    pdf = Pdf(data, None)
    plans = [
        replace(ReadTextLayer(index, _DPI).run(pdf), bookmarks=ReadBookmarks(index).run(pdf))
        for index in range(pdf.count())
    ]
    # A page that the model would read whole keeps its layer, as in `text` mode.
    return [lay_out(index, replace(plan, is_scan=False), (), None, "text") for index, plan in enumerate(plans)]


def score(truth: LongDocument, data: bytes, pages: list[Page]) -> tuple[Counter[str], list[str]]:
    """The counts, and a line for each mistake.

    A heading is right if the outline has its text at its level. A split table is joined if one table has all of its
    rows, in order, under a single header.
    """
    document = WholeDocument(pages)
    counts = Counter(documents=1, pages=len(pages), headings=len(truth.headings), tables=len(truth.tables))
    found = Counter((entry["level"], entry["text"]) for entry in document.outline())
    missed = Counter(truth.headings) - found
    counts["right headings"] = len(truth.headings) - missed.total()
    counts["false headings"] = (
        Counter(text for _, text in found.elements()) - Counter(t for _, t in truth.headings)
    ).total()
    mistakes = [f"heading {text!r} is not at level {level}" for level, text in missed]

    with pypdfium2.PdfDocument(data) as pdf:
        # On some pages of tables, PDFium puts a line break after each character.
        texts = ["".join(page.get_textpage().get_text_range().split()) for page in pdf]
    page_of = {key: index for index, text in enumerate(texts) for key in _KEY.findall(text)}
    tables = [element.block.cells for element in document.elements() if element.label == "table"]
    first_columns = [[cell.text.split(" ")[0] for cell in cells if cell.column == 0] for cells in tables]
    for column in first_columns:
        if len({key[:3] for key in column if _KEY.match(key)}) > 1:
            counts["merged tables"] += 1
            mistakes.append(f"the table of {column[1]} is merged with the next")
    for keys, following in zip(truth.tables, [*truth.tables[1:], None], strict=False):
        if following and page_of[following[0]] == page_of[keys[-1]] + 1:
            counts["tables before another on the next page"] += 1
        if page_of[keys[0]] != page_of[keys[-1]]:
            counts["split tables"] += 1
            if ["Code", *keys] in first_columns:
                counts["joined tables"] += 1
            else:
                mistakes.append(f"the table of {keys[0]}, from page {page_of[keys[0]]}, is not joined")
    return counts, mistakes


def score_chunks(data: bytes, pages: list[Page]) -> tuple[Counter[str], list[str]]:
    """PDFium says which text stands in a chunk's boxes. Its spaces and hyphens are ignored."""
    document = WholeDocument(pages)
    counts: Counter[str] = Counter()
    mistakes = []
    lines = []
    with pypdfium2.PdfDocument(data) as pdf:
        layers = [(page.get_textpage(), page.get_height()) for page in pdf]
        for chunk in chunks(document.elements(), _CHUNK_TOKENS):
            inside = ""
            for box in chunk["boxes"]:
                index, *corners = box.values()
                left, top, right, bottom = (each * 72 / _DPI for each in corners)
                layer, height = layers[index]
                inside += layer.get_text_bounded(left, height - bottom, right, height - top)
            letters = "".join(_words(inside))
            missing = [word for word in _words(chunk["text"]) if word not in letters]
            counts["chunks"] += 1
            counts["chunks whose boxes hold their words"] += not missing
            counts["chunks over their budget"] += chunk["tokens"] > _CHUNK_TOKENS
            if missing:
                mistakes.append(f"the boxes of a chunk on page {chunk['pages'][0]} lack {missing}")
            lines += chunk["text"].splitlines()
    whole = document.write()[0].splitlines()
    counts["documents that their chunks cover once"] += _body_words(lines) == _body_words(whole)
    return counts, mistakes


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", re.sub(r"</?\w+[^<>]*>", " ", text)))


def _body_words(lines: list[str]) -> list[str]:
    """Tables' headers are left out, since chunks repeat them."""
    pairs = pairwise([*lines, ""])
    return _words(" ".join(line for line, below in pairs if "<th" not in line and not below.startswith("| ---")))


def main(folder: Path, held_out: bool = False) -> None:
    """The folder keeps the PDFs for the next run."""
    documents = [describe(seed) for seed in (HELD_OUT_SEEDS if held_out else DEV_SEEDS)]
    folder.mkdir(parents=True, exist_ok=True)
    if missing := [each for each in documents if not (folder / f"{each.name}.pdf").exists()]:
        with tempfile.TemporaryDirectory() as scratch:
            render(missing, folder.absolute(), Path(scratch))
    totals = Counter({"merged tables": 0})
    for truth in documents:
        data = (folder / f"{truth.name}.pdf").read_bytes()
        pages = read_pages(data)
        counts, mistakes = score(truth, data, pages)
        chunk_counts, chunk_mistakes = score_chunks(data, pages)
        totals.update(counts)
        totals.update(chunk_counts)
        source = "bookmarks" if truth.has_bookmarks else "tags" if truth.is_tagged else "neither"
        totals.update({f"{key}, with {source}": counts[key] for key in ("headings", "right headings")})
        for mistake in chunk_mistakes if held_out else mistakes + chunk_mistakes:
            print(f"{truth.name}: {mistake}")
    for name, count in sorted(totals.items()):
        print(f"{name}: {count}")


if __name__ == "__main__":
    typer.run(main)
