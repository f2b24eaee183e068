"""Full-size Nemotron 3.5 Parse with random weights on one GPU: PDF bytes in over HTTP, Markdown out."""

import tempfile
import time
from pathlib import Path
from typing import Any

import httpx
import typer

from benchmarks import pdfs
from benchmarks.client import ocr
from benchmarks.parse_model import write_config, write_tiny_config
from benchmarks.server import serving

_COUNTS = ("busy_ms", "batches", "pieces", "preemptions")


def main(
    pages: int = 600, tokens: int = 1000, batch: int = 192, placement: str = "together", tiny: bool = False
) -> None:
    """`--tiny` rehearses with a small model and a few pages, which a CPU can run."""
    write_model = write_tiny_config if tiny else write_config
    warm_up_pages = 24
    if tiny:
        pages = min(pages, 8)
        tokens = min(tokens, 32)
        warm_up_pages = 2
    with tempfile.TemporaryDirectory() as folder:
        model = {"source": str(write_model(Path(folder))), "weights": "random", "placement": placement}
        model["decoder"] = {"max_running": batch, "drafters": []}
        with serving({"models": {"parse": model}}) as server:
            list(ocr(server.url, _document(pages, warm_up_pages), max_tokens=16, ignore_eos=True, mode="model"))
            data = _document(0, pages)
            before = _stages(server.url)
            start = time.perf_counter()
            done = list(ocr(server.url, data, max_tokens=tokens, ignore_eos=True, mode="model"))
            seconds = time.perf_counter() - start
            after = _stages(server.url)
    assert [page["tokens"] for page in done] == [tokens] * pages
    print(f"{pages} pages of {done[0]['dimensions']} in {seconds:.1f} s: {pages / seconds:.2f} pages a second")
    for name, stats in after.items():
        counts = {key: stats[key] - before[name][key] for key in _COUNTS if key in stats}
        print(f"{name}: {_breakdown(counts, pages, seconds)}")


def _document(first: int, count: int) -> bytes:
    return pdfs.pdf([pdfs.text(pdfs.prose(seed)) for seed in range(first, first + count)])


def _stages(url: str) -> dict[str, dict[str, Any]]:
    stages = httpx.get(f"{url}/v1/graph").json()["stages"]
    return {name: stats for name, stats in stages.items() if "busy_ms" in stats}


def _breakdown(counts: dict[str, int], pages: int, seconds: float) -> str:
    busy_ms = counts["busy_ms"]
    parts = [f"{busy_ms / pages:.1f} ms a page", f"at work for {busy_ms / 1000 / seconds:.0%} of the time"]
    if batches := counts.get("batches"):
        parts.append(f"{counts['pieces'] / batches:.1f} pages a batch")
    if "preemptions" in counts:
        parts.append(f"{counts['preemptions']} pre-emptions")
    return ", ".join(parts)


if __name__ == "__main__":
    typer.run(main)
