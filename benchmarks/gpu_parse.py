"""Seeded full-size Nemotron 3.5 Parse on one GPU: PDF bytes in over HTTP, Markdown out."""

import tempfile
import time
from pathlib import Path

import httpx
import typer

from benchmarks import pdfs
from benchmarks.client import ocr
from benchmarks.parse_model import write_config
from benchmarks.server import serving


def main(pages: int = 600, tokens: int = 1000, batch: int = 192, placement: str = "split") -> None:
    def document(first: int, count: int) -> bytes:
        return pdfs.pdf([pdfs.text(pdfs.prose(seed)) for seed in range(first, first + count)])

    with tempfile.TemporaryDirectory() as folder:
        model = {"source": str(write_config(Path(folder))), "weights": "random", "placement": placement}
        model["decoder"] = {"max_running": batch, "drafters": []}
        with serving({"models": {"parse": model}}) as server:

            def busy() -> dict[str, float]:
                stages = httpx.get(f"{server.url}/v1/graph").json()["stages"]
                return {name: stage["busy_ms"] / 1000 for name, stage in stages.items() if "busy_ms" in stage}

            list(ocr(server.url, document(pages, 24), max_tokens=16, ignore_eos=True, mode="model"))
            data, before, start = document(0, pages), busy(), time.perf_counter()
            done = list(ocr(server.url, data, max_tokens=tokens, ignore_eos=True, mode="model"))
            seconds, after = time.perf_counter() - start, busy()
    assert [page["tokens"] for page in done] == [tokens] * pages
    print(f"{pages} pages of {done[0]['dimensions']} in {seconds:.1f} s: {pages / seconds:.2f} pages a second")
    for name, total in after.items():
        worked = total - before[name]
        print(f"{name}: {worked / pages * 1000:.1f} ms a page, at work for {worked / seconds:.0%} of the time")


if __name__ == "__main__":
    typer.run(main)
