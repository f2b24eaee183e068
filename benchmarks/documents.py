"""Triptych's modes of parsing beside other PDF parsers, in one run: on pages with checks, and on generated pages."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Any

import pypdfium2
import typer

from benchmarks import pdfs
from benchmarks.checks import passes
from benchmarks.client import ocr
from benchmarks.corpus.peers import PEERS, read_with_peer
from benchmarks.corpus.scores import score
from benchmarks.jobs import TRIPTYCH
from benchmarks.server import serving
from benchmarks.stock import PARSER

# These need more than a page's Markdown.
_OTHER_CHECKS = ("reference_markdown", "error_without_password")

# For each file, its pages' Markdown and the seconds that they took.
Results = dict[Path, tuple[list[str], float]]
Reader = Callable[[list[Path]], Results]


def read_here(url: str, mode: str, max_tokens: int, files: list[Path]) -> Results:
    """One file at a time, over HTTP."""
    results = {}
    for file in files:
        start = time.perf_counter()
        pages = [page["markdown"] for page in ocr(url, file.read_bytes(), mode=mode, max_tokens=max_tokens)]
        results[file] = pages, time.perf_counter() - start
    return results


def read_there(python: Path, peer: str, files: list[Path]) -> Results:
    results = read_with_peer(python, peer, files)
    return {file: (result.pages, result.wall_seconds) for file, result in zip(files, results, strict=True)}


def checked_pages(checks_file: Path, readers: dict[str, Reader], saved: Path | None) -> None:
    """The files are all the PDFs in the checks' folder that open without a password."""
    layers = {}
    for file in sorted(checks_file.parent.rglob("*.pdf")):
        with suppress(pypdfium2.PdfiumError):
            layers[file] = _is_born_digital(pypdfium2.PdfDocument(file))
    rows = [json.loads(line) for line in checks_file.read_text().splitlines()]
    checks = [row for row in rows if row["type"] not in _OTHER_CHECKS and checks_file.parent / row["file"] in layers]
    for name, read in readers.items():
        results = read(list(layers))
        if saved:
            (saved / f"{name}.json").write_text(json.dumps({file.name: each for file, each in results.items()}))
        failed = [c for c in checks if not passes(c, results[checks_file.parent / c["file"]][0][c["page"] - 1])]
        on_scans = [check for check in checks if not layers[checks_file.parent / check["file"]]]
        digital = [results[file] for file, is_born_digital in layers.items() if is_born_digital]
        seconds = sum(seconds for _, seconds in digital) / sum(len(pages) for pages, _ in digital)
        print(f"{name}: {len(checks) - len(failed)} of {len(checks)} checks;", end=" ")
        print(f"{sum(check not in failed for check in on_scans)} of {len(on_scans)} on scans;", end=" ")
        print(f"{seconds:.3f} s a born-digital page\n  Failed: {' '.join(check['id'] for check in failed)}", flush=True)


def generated_pages(folder: Path, readers: dict[str, Reader]) -> None:
    files = sorted(folder.glob("*.pdf"))
    for name, read in readers.items():
        results = read(files)
        scores = [score(json.loads(file.with_suffix(".json").read_text()), results[file][0][0]) for file in files]
        row: dict[str, Any] = {
            key: round(fmean(each[key] for each in scores if key in each), 3)
            for key in ("text", "order", "table_cells", "headings")
        }
        row |= {key: sum(each[key] for each in scores) for key in ("numbers", "numbers_kept", "numbers_invented")}
        print(f"{name}: {row}; median {median(seconds for _, seconds in results.values()):.3f} s a page", flush=True)


def time_the_command() -> None:
    with tempfile.NamedTemporaryFile(suffix=".pdf") as file:
        Path(file.name).write_bytes(pdfs.pdf([pdfs.text(pdfs.prose(seed)) for seed in range(10)]))
        times = []
        for _ in range(3):
            start = time.perf_counter()
            subprocess.run([*TRIPTYCH, "parse", file.name], check=True, capture_output=True)
            times.append(time.perf_counter() - start)
    print(f"`triptych parse` on ten pages of text: {median(times):.2f} s", flush=True)


def _is_born_digital(document: pypdfium2.PdfDocument) -> bool:
    """A scan has no text on its first page, or lies under that text as an image of half the page or more."""
    page = document[0]
    bounds = [image.get_bounds() for image in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])]
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return page.get_textpage().count_chars() > 0 and covered < page.get_width() * page.get_height() / 2


def main(
    peers_python: Annotated[Path, typer.Argument(help="The Python of an environment that has the peers.")],
    checks: Annotated[Path | None, typer.Option(help="olmOCR-bench's JSON lines, beside their PDFs.")] = None,
    corpus: Annotated[Path | None, typer.Option(help="A folder that benchmarks.corpus.generate wrote.")] = None,
    parsers: str = ",".join(("text", "auto", "model", *PEERS)),
    max_tokens: int = 2048,
    save: Annotated[Path | None, typer.Option(help="A folder for the checked pages' Markdown.")] = None,
) -> None:
    time_the_command()
    with serving({"models": {"parse": {"source": PARSER}}}) as server:
        for mode in ("auto", "model"):
            list(ocr(server.url, pdfs.pdf([pdfs.text(["A first page"], top=60)], (600, 100)), mode=mode, max_tokens=8))
        readers: dict[str, Reader] = {
            name: partial(read_there, peers_python, name)
            if name in PEERS
            else partial(read_here, server.url, name, max_tokens)
            for name in parsers.split(",")
        }
        if checks:
            checked_pages(checks, readers, save)
        if corpus:
            # The model alone would take an hour on two cores.
            generated_pages(corpus, {name: read for name, read in readers.items() if name != "model"})


if __name__ == "__main__":
    typer.run(main)
