"""A light streaming client that notes when tokens arrive."""

import asyncio
import base64
import io
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import aiohttp
import httpx
import numpy as np
from PIL import Image

from deployments.loading import gc_paused


@dataclass(frozen=True)
class Trace:
    started: float
    arrivals: list[tuple[float, int]]  # (time, tokens so far)
    prompt_tokens: int

    @property
    def first_token(self) -> float:
        return self.arrivals[0][0] - self.started

    def seconds_a_token(self, since: float = 0.0, until: float = float("inf")) -> float:
        (start, before), *_, (end, after) = [arrival for arrival in self.arrivals if since <= arrival[0] <= until]
        return (end - start) / (after - before)


def new_images(random: np.random.Generator, count: int, size: tuple[int, int]) -> list[Image.Image]:
    return [Image.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize(size) for _ in range(count)]


def makespan(traces: list[Trace]) -> float:
    return max(trace.arrivals[-1][0] for trace in traces) - min(trace.started for trace in traces)


def image_part(image: Image.Image, detail: str, format: str = "PNG", quality: int = 75) -> dict[str, Any]:
    file = io.BytesIO()
    image.save(file, format, compress_level=1, quality=quality)
    url = f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def video_part(video: bytes) -> dict[str, Any]:
    return {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{base64.b64encode(video).decode()}"}}


def ask_all(
    url: str, model: str, contents: list[Any], tokens: int, delays: Sequence[float] = (), **more: Any
) -> list[Trace]:
    """Send all at once, or each after its delay. Each answer is greedy, and has exactly `tokens` tokens."""

    async def ask(session: aiohttp.ClientSession, content: Any, delay: float | None) -> Trace:
        await asyncio.sleep(delay or 0)
        body = {
            "model": model,
            "messages": [{"role": "user", "content": content}],
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            **more,
        }
        started, arrivals = time.perf_counter(), {}
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            assert response.ok, await response.text()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    usage = json.loads(line[6:])["usage"]
                    arrivals.setdefault(usage["completion_tokens"], time.perf_counter())
        assert usage["completion_tokens"] == tokens
        return Trace(started, [(at, count) for count, at in arrivals.items()], usage["prompt_tokens"])

    async def run() -> list[Trace]:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=3600)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            return await asyncio.gather(*(ask(session, *each) for each in zip_longest(contents, delays)))

    # With torch imported, one full collection would hold up a burst of requests for 0.2 s.
    with gc_paused():
        return asyncio.run(run())


def ocr(url: str, document: bytes, **options: Any) -> Iterator[dict[str, Any]]:
    """The model `parse`'s pages, as they arrive."""
    source = {"document_url": f"data:application/pdf;base64,{base64.b64encode(document).decode()}"}
    body = {"model": "parse", "document": source, "stream": True, **options}
    with httpx.stream("POST", f"{url}/v1/ocr", json=body, timeout=3600, trust_env=False) as response:
        assert response.is_success, response.read()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                yield from json.loads(line[6:])["pages"]
