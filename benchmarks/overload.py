"""SmolVLM2 at three times its capacity: what it serves, what it refuses, and its memory."""

import asyncio
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import numpy as np
import typer

from benchmarks.client import new_images
from benchmarks.server import Server, serving
from cluster.planning.files import RequestType
from graphs.planning.samples import Samples

MODEL = {"source": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "decoder": {"max_running": 8}}
ROOM = 16


async def phase(server: Server, samples: Samples, seconds: float, rate: float | None) -> float:
    """Poisson arrivals at `rate`, or with None as many clients as the server admits. Returns answers a second."""
    ends: list[tuple[float, int]] = []
    random, memory = np.random.default_rng(0), []

    async def send() -> None:
        async with session.post(server.url + samples.route, json=samples.body(samples.media())) as response:
            await response.read()
            ends.append((time.monotonic(), response.status))

    async def client() -> None:
        while True:
            await send()

    async def arrivals(rate: float) -> None:
        async with asyncio.TaskGroup() as requests:
            while True:
                requests.create_task(send())
                await asyncio.sleep(random.exponential(1 / rate))

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        load = asyncio.gather(*([arrivals(rate)] if rate else [client() for _ in range(ROOM)]))
        for _ in range(5):
            await asyncio.sleep(seconds / 4)
            memory.append(await asyncio.to_thread(server.memory))
        load.cancel()
        await asyncio.gather(load, return_exceptions=True)
    # The first quarter fills the queue.
    counted = [(at, status) for at, status in ends if at > ends[-1][0] - seconds]
    times = [at for at, status in counted if status == 200]
    answers = float(np.polyfit(np.array(times) - times[0], range(len(times)), 1)[0])
    print(f"{answers:.3f} answers a second; {dict(Counter(status for _, status in counted))}", end="; ")
    print("GB:", *(f"{each / 1e9:.2f}" for each in memory), flush=True)
    return answers


def main(seconds: float = 80) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        new_images(np.random.default_rng(0), 1, (384, 384))[0].save(Path(scratch, "a.jpg"))
        samples = Samples("vision", RequestType(files=(Path("a.jpg"),), output_tokens=16), Path(scratch))
    config = {"models": {"vision": MODEL}, "limits": {"max_requests": ROOM}, "cache": {"max_bytes": 2**24}}
    with serving(config) as server:
        peak = asyncio.run(phase(server, samples, seconds, None))
        time.sleep(5)
        print(f"At 3x: {asyncio.run(phase(server, samples, seconds, 3 * peak)) / peak:.0%} of the peak")


if __name__ == "__main__":
    typer.run(main)
