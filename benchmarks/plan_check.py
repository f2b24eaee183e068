"""The planner's throughput against a real server's, on mixes that its profile was not measured on.

On a GPU the model is a seeded Keye-VL. On a CPU it is SmolVLM2, with fewer tokens.
"""

import asyncio
import json
import tempfile
import time
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from random import Random

import numpy as np
import torch
import typer

from benchmarks import traces
from benchmarks.client import new_images
from benchmarks.jobs import steady_rate
from benchmarks.keye_model import write_config
from benchmarks.server import serving
from cluster.planning.files import DAY_SECONDS, Profile, RequestType, Traffic
from cluster.planning.search import layouts
from cluster.planning.simulation import our_policy, simulate
from graphs.planning.measure import connect, fit_text, measure
from graphs.planning.samples import Samples
from triptych.settings import ModelSettings

# Requests, in the order of the kinds.
MIXES = {"mostly images": (4, 3, 1), "mostly text": (1, 1, 2)}
SMALL_KINDS = {
    "tags": RequestType(files=(traces.PICTURE,) * 2, output_tokens=8),
    "caption": RequestType(files=(traces.PICTURE,), output_tokens=48),
    "essay": RequestType(prompt_tokens=128, output_tokens=160),
}


def predicted(traffic: Traffic, profile: Profile, settings: ModelSettings, mix: tuple[int, ...]) -> float:
    """All the stages share one device, which gets more than it can serve."""
    (host,) = next(layouts(traffic, [profile], settings))
    flood = traffic.model_copy(update={"hours": {0: dict(zip(traffic.kinds, 100.0 * np.array(mix), strict=True))}})
    alone = replace(host, stage=replace(host.stage, min_replicas=1, max_replicas=1))
    return simulate([alone], flood, our_policy({})).served / DAY_SECONDS


async def measured(url: str, traffic: Traffic, folder: Path, mix: tuple[int, ...], clients: int, count: int) -> float:
    kinds = [Samples(traffic.model, kind, folder) for kind in traffic.kinds.values()]
    a_round = [samples for samples, share in zip(kinds, mix, strict=True) for _ in range(share)]
    Random(0).shuffle(a_round)
    order, times = cycle(a_round), []
    async with connect(url, traffic.model) as server:
        for samples in kinds:
            await fit_text(server, samples)

        async def client() -> None:
            while True:
                samples = next(order)
                await server.send(samples.route, samples.body(samples.media()))
                times.append(time.monotonic())
                if len(times) >= count:
                    return

        running = [asyncio.create_task(client()) for _ in range(clients)]
        (await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))[0].pop().result()
        for task in running:
            task.cancel()
    # Short requests finish first, so the mix of those that finish takes a while to settle.
    return steady_rate(times[count // 4 :], [1] * len(times[count // 4 :]))


def main(output: Path, accelerator: str = "H100", rounds: float = 8, smaller: str = "") -> None:
    """Writes the profile to `output`. Each mix runs for `rounds` batches. `smaller` rehearses Keye on a CPU."""
    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        folder, batch = Path(scratch), 64 if on_gpu else 8
        new_images(np.random.default_rng(0), 1, traces.PICTURE_SIZE if on_gpu else (384, 384))[0].save(
            folder / traces.PICTURE
        )
        model = {"source": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "decoder": {"max_running": batch}}
        if on_gpu or smaller:
            model |= {"source": str(write_config(folder, "Keye", **json.loads(smaller or "{}"))), "weights": "random"}
        traffic = Traffic(
            model="vision", kinds=traces.KINDS if on_gpu else SMALL_KINDS, hours={0: {"tags": 1}}, p95_seconds=2
        )
        config = {"models": {"vision": model}, "cache": {"max_bytes": 2**31}, "limits": {"max_requests": 4 * batch}}
        with serving(config) as server:
            profile = asyncio.run(measure(server.url, traffic, folder, accelerator if on_gpu else "CPU", batch, print))
            output.write_text(profile.model_dump_json(indent=1) + "\n")
            for name, mix in MIXES.items():
                ours = predicted(traffic, profile, ModelSettings(**model), mix)
                real = asyncio.run(measured(server.url, traffic, folder, mix, 2 * batch, int(rounds * batch)))
                print(
                    f"{name}: predicted {ours:.2f} requests a second, measured {real:.2f} ({ours / real - 1:+.0%})",
                    flush=True,
                )


if __name__ == "__main__":
    typer.run(main)
