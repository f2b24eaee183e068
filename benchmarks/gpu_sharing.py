"""Chat models, a parser and FLUX.2 klein on one GPU that holds half of their weights, at full size with random weights.

    python -m benchmarks.gpu_sharing

It first serves one of each without sharing, for the answers and the throughput to compare with. The shared server gets
`--gpu-gib`, and this process fills the rest of the GPU, so any excess runs out of memory. The host needs 120 GiB.
`--tiny` is a rehearsal on a CPU, whose numbers mean nothing.
"""

import itertools
import math
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import numpy as np
import torch
import typer

from benchmarks import plan_sharing
from benchmarks.client import ask_all
from benchmarks.gpu_workloads import Workloads
from benchmarks.server import serving
from benchmarks.sharing_models import answer, write_models

_GIB = 2**30
# The large chat model is `stock`, and these are copies of it.
_COPIES = ("second", "third", "fourth")
# Each phase's models get one request after another. With one at a time, batches cannot change the rounding.
_PHASES = [("stock", "parse"), ("second", "image"), ("third", "small"), ("stock", "fourth", "image", "parse")]


def throughput(url: str, tiny: bool) -> float:
    """The second round counts, so that the KV cache has grown. The requests fit it on both sides."""
    work = Workloads(url)
    shape = (4, 20, 4) if tiny else (32, 1000, 256)
    return [work.rate(work.texts(*shape[:2]), shape[2]) for _ in range(2)][-1]


def stages(url: str) -> dict[str, dict[str, Any]]:
    """Each model has one deployment."""
    listed = httpx.get(f"{url}/v1/graph", timeout=60, trust_env=False).json()["stages"].values()
    return {stage["model"]: stage for stage in listed if stage["model"]}


def shifting_traffic(url: str, alone: dict[str, set[str]], seconds: float, tiny: bool) -> None:
    def client(model: str) -> tuple[list[float], int]:
        end = time.monotonic() + seconds
        times = [time.monotonic()]
        num_equal = 0
        while times[-1] < end:
            num_equal += answer(url, model, tiny) in alone["stock" if model in _COPIES else model]
            times.append(time.monotonic())
        return list(np.diff(times)), num_equal

    for phase in _PHASES:
        with ThreadPoolExecutor(len(phase)) as pool:
            for model, (latencies, num_equal) in zip(phase, pool.map(client, phase), strict=True):
                counts = f"{num_equal} of {len(latencies)} answers equal those without sharing"
                print(f"{model}: {counts}; median {median(latencies):.2f} s, longest {max(latencies):.2f} s")


def first_token_from_sleep(url: str, model: str, tiny: bool) -> float:
    """The copies push it out of the GPU. The time includes the sleep of the idle replica that makes room for it."""
    for other in itertools.islice(itertools.cycle(_COPIES), 2 * len(_COPIES)):
        if stages(url)[model]["asleep"]:
            time.sleep(1)
            return ask_all(url, model, ["Hello"], 2)[0].first_token
        answer(url, other, tiny)
    return math.nan


def main(gpu_gib: float = 41, phase_seconds: float = 6, tiny: bool = False) -> None:
    environment = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "0"}
    with tempfile.TemporaryDirectory() as root:
        models = write_models(Path(root), tiny)
        shares = {"stock": 0.45, "small": 0.12, "parse": 0.08, "image": 0.35}
        fixed = {}
        for name, model in models.items():
            stage = "diffusion" if name == "image" else "decoder"
            fixed[name] = model | {stage: model[stage] | {"gpus": shares[name]}}
        with serving({"models": fixed}, env=environment) as server:
            # The second answer comes from the prefix cache, and may round in another way.
            alone = {name: {answer(server.url, name, tiny) for _ in range(2)} for name in models}
            rate_alone = throughput(server.url, tiny)
            costs = {name: plan_sharing.measure_cost(server.url, name, tiny) for name in models}

        capacity = 1 if tiny else int(gpu_gib * _GIB)
        ballast = None
        if not tiny:
            print(torch.cuda.get_device_name())
            ballast = torch.empty(torch.cuda.mem_get_info()[0] - int(capacity / 0.96), dtype=torch.uint8, device="cuda")
        models |= dict.fromkeys(_COPIES, models["stock"])
        costs |= dict.fromkeys(_COPIES, costs["stock"])
        sharing = {"enabled": True, "max_gpu_bytes": capacity}
        with serving({"models": models, "sharing": sharing}, env=environment) as server:
            weights = sum(stage["weight_bytes"] for stage in stages(server.url).values())
            print(f"{weights / _GIB:.1f} GiB of weights on {capacity / _GIB:.1f} GiB of the GPU")
            shifting_traffic(server.url, alone, phase_seconds, tiny)
            plan_sharing.compare(server.url, _PHASES, costs, stages(server.url), capacity, tiny)
            for model in ("stock", "small"):
                print(f"{model}: first token from sleep in {first_token_from_sleep(server.url, model, tiny):.2f} s")
            print(f"Throughput beside sleepers: {throughput(server.url, tiny) / rate_alone:.0%} of {rate_alone:.1f}/s")
            for model, stage in stages(server.url).items():
                print(f"{model}: {stage['wakes']} wakes in {stage['wake_ms']} ms; {stage['replica_memory']}")
        del ballast


if __name__ == "__main__":
    typer.run(main)
