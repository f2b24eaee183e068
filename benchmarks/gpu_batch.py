"""Seeded Keye-VL on one GPU: what a batch costs live requests, and what they cost the batch."""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import openai
import typer

from benchmarks.client import ask_all, image_part, new_images
from benchmarks.keye_model import write_config
from benchmarks.server import serving

LIVE_SHARE, TOKENS = 0.3, 128


def main(seconds: float = 20, requests: int = 1500, side: int = 672, smaller: str = "{}") -> None:
    """Capacity is the batch's rate alone. `requests` must outlast two phases."""
    random = np.random.default_rng(0)

    def contents(count: int) -> list[Any]:
        with ThreadPoolExecutor() as pool:
            parts = pool.map(lambda image: image_part(image, "high", "JPEG"), new_images(random, count, (side, side)))
            return [[part, {"type": "text", "text": "Describe it."}] for part in parts]

    def live(url: str, asked: list[Any]) -> dict[str, float]:
        """Poisson arrivals, the same in both phases."""
        delays = np.sort(np.random.default_rng(1).uniform(0, seconds, len(asked)))
        traces = ask_all(url, "keye", asked, TOKENS, delays=delays.tolist())
        median, p95 = np.percentile([trace.first_token for trace in traces], (50, 95))
        later = float(np.median([trace.seconds_a_token() for trace in traces]))
        return {"p95, first token": p95, "median, first token": median, "median, time a token": later}

    body = {"model": "keye", "max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}
    lines = (
        json.dumps({"custom_id": str(n), "body": body | {"messages": [{"role": "user", "content": content}]}})
        for n, content in enumerate(contents(requests))
    )
    with tempfile.TemporaryDirectory() as folder:
        model = {"source": str(write_config(Path(folder), "Keye", **json.loads(smaller))), "weights": "random"}
        with serving({"models": {"keye": model}}) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
            ask_all(server.url, "keye", contents(4), 4)
            file = client.files.create(file="\n".join(lines).encode(), purpose="batch")
            name = client.batches.create(
                input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
            ).id

            def progress() -> np.ndarray:
                batch: Any = client.batches.retrieve(name)
                assert batch.status in ("validating", "in_progress") and not batch.request_counts.failed, batch
                return np.array([batch.request_counts.completed, time.monotonic()])

            while not (start := progress())[0]:
                time.sleep(0.2)
            time.sleep(seconds)
            solo = np.divide(*progress() - start)
            count = max(round(LIVE_SHARE * solo * seconds), 2)
            with ThreadPoolExecutor(1) as thread:
                asking, start = thread.submit(live, server.url, contents(count)), progress()
                time.sleep(seconds)
                shared, beside = np.divide(*progress() - start), asking.result()
            client.batches.cancel(name)
            while client.batches.retrieve(name).status != "cancelled":
                time.sleep(0.2)
            alone = live(server.url, contents(count))
    print(f"Batch: {solo:.1f} requests a second alone, {shared:.1f} beside live ones ({shared / solo:.0%})")
    for figure, before in alone.items():
        after = beside[figure]
        print(f"Live {figure}: {before * 1000:.1f} ms alone, {after * 1000:.1f} ms beside ({after / before:.2f}x)")


if __name__ == "__main__":
    typer.run(main)
