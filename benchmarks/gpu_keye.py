"""Seeded Keye-VL at full size on one GPU, through HTTP: time to the first token, and tokens a second."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import numpy as np
import typer

from benchmarks.client import ask_all, image_part, makespan, new_images, video_part
from benchmarks.keye_model import write_config
from benchmarks.server import serving
from benchmarks.videos import new_video

IMAGE, VIDEO, VIDEO_SECONDS = (896, 896), (640, 360), 4


def contents(kind: str, count: int, random: np.random.Generator) -> list[Any]:
    """New to every cache."""

    def part(own: np.random.Generator) -> dict[str, Any]:
        if kind == "image":
            return image_part(new_images(own, 1, IMAGE)[0], "high")
        return video_part(new_video(own, VIDEO_SECONDS, VIDEO))

    with ThreadPoolExecutor() as pool:
        return [[each, {"type": "text", "text": "Describe it."}] for each in pool.map(part, random.spawn(count))]


def main(version: str = "Keye", tokens: int = 768, streams: int = 64, rounds: int = 3, smaller: str = "{}") -> None:
    """`smaller` is JSON with `layers`, and keys of the decoder's config."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        model = {"source": str(write_config(Path(folder), version, **json.loads(smaller))), "weights": "random"}
        with serving({"models": {"keye": model}}) as server:
            for kind in ("image", "video"):
                ask_all(server.url, "keye", contents(kind, 2, random), 8)
                for count in (1, streams):
                    runs = [ask_all(server.url, "keye", contents(kind, count, random), tokens) for _ in range(rounds)]
                    report(kind, runs, tokens)
            print(httpx.get(f"{server.url}/v1/graph", trust_env=False).json()["stages"]["keye-decoder"])


def report(kind: str, runs: list[list[Any]], tokens: int) -> None:
    """Medians over the rounds. The steady rate is counted while all streams are decoding."""
    firsts, steady, whole = [], [], []
    for traces in runs:
        since, until = max(t.arrivals[0][0] for t in traces), min(t.arrivals[-1][0] for t in traces)
        firsts.append(median(trace.first_token for trace in traces))
        steady.append(
            sum(1 / trace.seconds_a_token(since, until) for trace in traces) if until - since > 0.6 else np.nan
        )
        whole.append(len(traces) * tokens / makespan(traces))
    print(
        f"{kind}, {len(traces)} streams, {traces[0].prompt_tokens} prompt tokens: first token after "
        f"{median(firsts) * 1000:.0f} ms; {median(steady):.0f} tokens a second steady, {median(whole):.0f} overall"
    )


if __name__ == "__main__":
    typer.run(main)
