"""The page rows of `make bench` alone: `mode: model` beside vLLM's server, with one server up at a time."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from transformers import AutoProcessor

from benchmarks.server import serving
from benchmarks.stock import PARSER, Mode, stock
from benchmarks.workloads import Figures, documents, read_here, read_on_vllm, read_papers


def show(side: str, figures: Figures) -> None:
    for name in ("digital", "scans"):
        checks = figures[f"{name} checks"]
        print(f"{side}, {name}: {figures[name]:.1f} s a page; {sum(checks)} of {len(checks)} checks;", end=" ")
        print(f"tokens {figures[f'{name} tokens']}", flush=True)


def main(
    pdfs: list[Path],
    checks: Annotated[Path | None, typer.Option(help="Checks on them, as olmOCR-bench's JSON lines.")] = None,
    dtype: Annotated[str, typer.Option(help="vLLM's. Without AVX-512 BF16 or AMX, choose float32.")] = "bfloat16",
    eager: Annotated[bool, typer.Option(help="Do not have vLLM compile the model.")] = False,
) -> None:
    papers = read_papers(pdfs, checks)
    with serving({"models": {"parse": {"source": PARSER}}}) as server:
        show("Triptych", documents(partial(read_here, server.url), papers))
    with stock(PARSER, Mode(dtype, eager)) as server:
        show("vLLM", documents(partial(read_on_vllm, server.url, AutoProcessor.from_pretrained(PARSER)), papers))


if __name__ == "__main__":
    typer.run(main)
