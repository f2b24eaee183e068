"""Writes 201 one-page PDFs with their ground truth: python -m benchmarks.corpus.generate DIR

It needs `soffice`, `pdflatex` and `chromium` on the PATH, and the Liberation, DejaVu and Noto fonts.
Tune a parser on DIR/dev, and keep DIR/held_out for the scores that you report.
"""

import argparse
import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pypdfium2

from benchmarks.corpus import chromium, latex, libreoffice
from benchmarks.corpus.content import WRITERS, describe
from benchmarks.corpus.markdown import tokens
from benchmarks.corpus.page import Page
from benchmarks.corpus.scores import body_tokens

PRODUCERS = {"libreoffice": libreoffice.render, "latex": latex.render, "chromium": chromium.render}
PAGES_PER_PRODUCER = 67
MAX_ATTEMPTS = 8


def fits(page: Page, path: Path) -> bool:
    """Checks that the PDF is one page, and that all of the body's characters and numbers are on it."""
    if not path.exists():
        return False
    with pypdfium2.PdfDocument(path) as pdf:
        if len(pdf) != 1:
            return False
        width, height = pdf[0].get_size()
        # A slide can run off its page or into its footer without making a second page.
        bottom = 0.07 * height if page.kind == "slide" else 0
        found = tokens(pdf[0].get_textpage().get_text_bounded(0, bottom, width, height))
    expected = body_tokens(page.truth())
    text = " ".join(found)
    has_numbers = all(token in text for token in expected if token[0].isdigit())
    return has_numbers and not Counter("".join(expected)) - Counter(text)


def generate(producer: str, output: Path, scratch: Path) -> None:
    offset = list(PRODUCERS).index(producer) * PAGES_PER_PRODUCER
    kinds = list(WRITERS)
    pending = list(range(offset, offset + PAGES_PER_PRODUCER))
    for attempt in range(MAX_ATTEMPTS):
        pages = {}
        for index in pending:
            cycle, position = divmod(index, len(kinds))
            kind = kinds[position]
            pages[index] = describe(f"{index:03}-{producer}-{kind}", producer, kind, cycle % 2 == 0, attempt)
        folder = scratch / producer
        folder.mkdir(exist_ok=True)
        PRODUCERS[producer](list(pages.values()), folder)
        for index, page in pages.items():
            pdf = folder / f"{page.name}.pdf"
            if fits(page, pdf):
                split = output / ("held_out" if index % 3 == 2 else "dev")
                split.mkdir(parents=True, exist_ok=True)
                shutil.copy(pdf, split)
                (split / f"{page.name}.json").write_text(
                    json.dumps(page.truth(), ensure_ascii=False, indent=1), "utf-8"
                )
                pending.remove(index)
            pdf.unlink(missing_ok=True)
        print(f"{producer}: {PAGES_PER_PRODUCER - len(pending)} of {PAGES_PER_PRODUCER} pages fit", flush=True)
        if not pending:
            return
    raise RuntimeError(f"These pages do not fit after {MAX_ATTEMPTS} attempts: {[pages[i].name for i in pending]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, metavar="DIR")
    parser.add_argument("--producer", choices=PRODUCERS, action="append", help="write only this producer's pages")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for producer in arguments.producer or PRODUCERS:
            generate(producer, arguments.output, Path(scratch))


if __name__ == "__main__":
    main()
