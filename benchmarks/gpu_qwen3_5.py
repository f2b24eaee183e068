"""Qwen3.5 at full size with random weights: images at 1 and 64 streams, beside stock vLLM on the same GPU.

    python -m benchmarks.gpu_qwen3_5 27b

The 35B model's weights take 67 GiB, so 64 streams need more memory than an H100 has.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.client import ask_all, image_part, makespan, new_images
from benchmarks.qwen3_5_model import QWEN3_5_27B, QWEN3_5_35B_A3B, write_config
from benchmarks.server import Server, serving, stock_vllm

MODELS = {"27b": QWEN3_5_27B, "35b-a3b": QWEN3_5_35B_A3B}
STREAMS = (1, 64)
# An image of this size is 768 tokens.
SIZE = (1024, 768)
QUESTION = {"type": "text", "text": "Describe it."}


def start(side: str, folder: Path) -> AbstractContextManager[Server]:
    """Neither side drafts: random weights repeat themselves, so the guesses' success would mean nothing."""
    if side == "stock":
        options = ["--load-format", "dummy", "--max-num-seqs", str(max(STREAMS)), "--max-model-len", "32768"]
        return stock_vllm(str(folder), *options, "--limit-mm-per-prompt", '{"image": 1, "video": 0}')
    model = {"source": str(folder), "weights": "random", "engine": side, "placement": "together"}
    return serving({"models": {"stock": model | {"decoder": {"max_running": max(STREAMS), "drafters": []}}}})


def measure(url: str, random: np.random.Generator, streams: int, rounds: int, tokens: int) -> tuple[float, float]:
    """Each stream asks about new images, one after another. Returns requests a second, and the median first token."""

    def stream(contents: list[Any]) -> list[Any]:
        return [ask_all(url, "stock", [content], tokens)[0] for content in contents]

    work = [
        [[image_part(image, "high", "JPEG"), QUESTION] for image in new_images(random, rounds, SIZE)]
        for _ in range(streams)
    ]
    with ThreadPoolExecutor(streams) as pool:
        traces = [trace for each in pool.map(stream, work) for trace in each]
    return len(traces) / makespan(traces), median(trace.first_token for trace in traces)


def main(
    model: Annotated[str, typer.Argument(help=" or ".join(MODELS))],
    sides: Annotated[str, typer.Option(help="stock is vLLM's own server; the others are our engines")] = "stock,native",
    rounds: int = 4,
    tokens: int = 128,
) -> None:
    rates = {}
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), MODELS[model])
        for side in sides.split(","):
            random = np.random.default_rng(0)
            with start(side, Path(folder)) as server:
                measure(server.url, random, max(STREAMS), rounds=1, tokens=8)
                for streams in STREAMS:
                    rate, first_token = measure(server.url, random, streams, rounds, tokens)
                    rates[side, streams] = rate
                    line = f"{side}, {streams} streams: {rate:.2f} requests/s, first token {first_token * 1000:.0f} ms"
                    if side != "stock" and ("stock", streams) in rates:
                        line += f", {rate / rates['stock', streams]:.0%} of stock vLLM's throughput"
                    print(line, flush=True)


if __name__ == "__main__":
    typer.run(main)
