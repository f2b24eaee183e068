"""Runs in the peers' Python, and imports nothing from this project. pymupdf4llm is AGPL, so it is only run here."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pypdfium2

Reader = Callable[[str], list[str]]


def load_pymupdf4llm() -> Reader:
    import pymupdf4llm

    # The checks want running headers and footers left out.
    options = {"page_chunks": True, "use_ocr": False, "header": False, "footer": False}
    return lambda path: [page["text"] for page in pymupdf4llm.to_markdown(path, **options)]


def load_liteparse() -> Reader:
    from liteparse import LiteParse

    parser = LiteParse(ocr_enabled=False, output_format="markdown", quiet=True)
    return lambda path: [page.markdown for page in parser.parse(path).pages]


def load_pdftext() -> Reader:
    from pdftext.extraction import paginated_plain_text_output

    return lambda path: paginated_plain_text_output(path, sort=True)


def load_docling_parse() -> Reader:
    from docling_parse.pdf_parser import ContentConfig, ContentLevel, DoclingPdfParser

    parser = DoclingPdfParser()
    # Only the lines are used, so the peer is not timed on making Python objects of the rest.
    config = ContentConfig(
        char_cells_content_level=ContentLevel.COMPUTE,
        word_cells_content_level=ContentLevel.COMPUTE,
        shapes_content_level=ContentLevel.COMPUTE,
        bitmaps_content_level=ContentLevel.SKIP,
    )

    def read(path: str) -> list[str]:
        document = parser.load(path, content_config=config)
        try:
            return ["\n".join(cell.text for cell in page.textline_cells) for _, page in document.iterate_pages()]
        finally:
            document.unload()

    return read


LOADERS = {
    "pymupdf4llm": load_pymupdf4llm,
    "liteparse": load_liteparse,
    "pdftext": load_pdftext,
    "docling-parse": load_docling_parse,
}


def page_count(path: str) -> int:
    """A file that PDFium cannot open counts as one page."""
    try:
        with pypdfium2.PdfDocument(path) as pdf:
            return len(pdf)
    except (pypdfium2.PdfiumError, OSError):
        return 1


def measure(read: Reader, path: str) -> dict[str, Any]:
    error = ""
    cpu_start = time.process_time()
    wall_start = time.perf_counter()
    try:
        pages = read(path)
    except Exception as failure:
        pages = []
        error = f"{type(failure).__name__}: {failure}"
    times = {"cpu_seconds": time.process_time() - cpu_start, "wall_seconds": time.perf_counter() - wall_start}
    return {"pages": pages + [""] * (page_count(path) - len(pages)), "error": error, **times}


def warm_up(read: Reader, paths: list[str], scratch: Path) -> None:
    """Reads the first page of the first file that opens."""
    for path in paths:
        try:
            with pypdfium2.PdfDocument(path) as source, pypdfium2.PdfDocument.new() as copy:
                copy.import_pages(source, [0])
                copy.save(scratch)
        except (pypdfium2.PdfiumError, OSError):
            continue
        measure(read, str(scratch))
        return


def main() -> None:
    read = LOADERS[sys.argv[1]]()
    output = Path(sys.argv[2])
    paths = json.load(sys.stdin)
    warm_up(read, paths, output.with_name("warm_up.pdf"))
    output.write_text(json.dumps([measure(read, path) for path in paths]), "utf-8")


if __name__ == "__main__":
    main()
