"""FLUX.2 klein, Z-Image and Qwen-Image at full size with random weights: through HTTP, beside diffusers in one run.

    python -m benchmarks.gpu_images klein z-image qwen-image

diffusers' time ends with a PIL image, and ours when the client has read a PNG. Each prompt is new, so that no cache
holds it, and of one length. `--tiny` is a rehearsal on a CPU, whose numbers mean nothing.
"""

import base64
import io
import itertools
import multiprocessing
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Annotated, Any

import httpx
import typer
from PIL import Image

from benchmarks.image_models import write_config
from benchmarks.server import Server, serving

_CLIENTS = 8
_PROMPTS = (f"A lighthouse on a rocky coast at dusk, in oil on canvas, number {n:04}" for n in itertools.count())


@dataclass(frozen=True)
class Workload:
    steps: int
    guidance_scale: float
    # The timed images for each row.
    rounds: int
    # The steps of each image while eight clients run. Fewer steps only make it harder to keep the GPU busy.
    load_steps: int
    # How many copies of the model fit on a GPU of 80 GB. Their rows share a server, and so compile at the same time.
    copies: int
    side: int = 1024


WORKLOADS = {
    "klein": Workload(steps=4, guidance_scale=1, rounds=7, load_steps=4, copies=3),
    "z-image": Workload(steps=9, guidance_scale=0, rounds=3, load_steps=9, copies=3),
    "qwen-image": Workload(steps=50, guidance_scale=4, rounds=1, load_steps=3, copies=1),
}
# Each row's settings under `diffusion`.
ROWS: dict[str, dict[str, Any]] = {
    "eager": {},
    "compiled": {"compile": True},
    "fp8": {"compile": True, "quantization": "fp8"},
    "cache": {"compile": True, "step_cache_threshold": 0.2},
}
_START = time.monotonic()


def say(line: str) -> None:
    print(f"[{time.monotonic() - _START:4.0f} s] {line}", flush=True)


@contextmanager
def going_on(part: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        say(f"{part} failed:\n{traceback.format_exc()[-2500:]}")


def timed(work: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times)


def peer(name: str, folder: Path, workload: Workload, compiles: bool) -> dict[str, float]:
    """It runs in a process of its own, which then frees the GPU."""
    import diffusers
    import torch

    from benchmarks.ceilings import DEVICE
    from triptych.imagegen.diffusers.from_configs import network_builders, with_random_weights
    from triptych.runtime.checkpoints.source import resolve
    from triptych.runtime.devices.device import Device

    builders = network_builders(resolve(str(folder), None, "model_index.json"))
    networks = {key: with_random_weights(build, Device(DEVICE, torch.bfloat16)) for key, build in builders.items()}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **networks)
    pipeline.set_progress_bar_config(disable=True)
    options: dict[str, Any] = {"guidance_scale": workload.guidance_scale}
    if name == "qwen-image":
        options = {"true_cfg_scale": workload.guidance_scale, "negative_prompt": " "}

    def generate(steps: int) -> None:
        pipeline(prompt=next(_PROMPTS), width=workload.side, height=workload.side, num_inference_steps=steps, **options)

    seconds = {}
    for label in ("diffusers", "diffusers compiled") if compiles else ("diffusers",):
        with going_on(f"{name}, {label}"):
            if label == "diffusers compiled":
                pipeline.transformer.compile_repeated_blocks()
            generate(2)
            seconds[label] = timed(partial(generate, workload.steps), workload.rounds)
            print(f"{name}, {label}: {seconds[label]:.3f} s", flush=True)
    return seconds


def request(client: httpx.Client, row: str, workload: Workload, steps: int, prompt: str = "") -> httpx.Response:
    body = {"model": row, "prompt": prompt or next(_PROMPTS), "size": f"{workload.side}x{workload.side}"}
    body |= {"num_inference_steps": steps, "guidance_scale": workload.guidance_scale}
    reply = client.post("/v1/images/generations", json=body)
    if not reply.is_success:
        raise RuntimeError(reply.text)
    return reply


def one_client(client: httpx.Client, name: str, row: str, workload: Workload, peers: dict[str, float]) -> None:
    replies = []
    before = diffusion_counts(client, row)
    seconds = timed(lambda: replies.append(request(client, row, workload, workload.steps)), workload.rounds)
    after = diffusion_counts(client, row)
    file = base64.b64decode(replies[-1].json()["data"][0]["b64_json"])
    notes = [f"{theirs / seconds:.2f}x {label}" for label, theirs in peers.items()]
    if "cached_passes" in after:
        cached, passes = (after[key] - before[key] for key in ("cached_passes", "forward_passes"))
        notes.append(f"{cached} of {passes} passes cached")
    if not Image.open(io.BytesIO(file)).getbbox():
        notes.append("THE IMAGE IS BLACK, so the network has overflowed")
    notes.append(f"a PNG of {len(file) / 1e6:.1f} MB; {replies[-1].headers['server-timing']}")
    say(f"{name}, Triptych {row}: {seconds:.3f} s; {'; '.join(notes)}")


def repeated_prompt(client: httpx.Client, name: str, row: str, workload: Workload) -> None:
    prompt = next(_PROMPTS)
    request(client, row, workload, 2, prompt)
    seconds = timed(partial(request, client, row, workload, workload.steps, prompt), workload.rounds)
    say(f"{name}, Triptych {row}, with the prompt's embeddings cached: {seconds:.3f} s")


def diffusion_counts(client: httpx.Client, row: str) -> dict[str, Any]:
    return client.get("/v1/graph").json()["stages"][f"{row}-diffusion"]


def eight_clients(client: httpx.Client, name: str, row: str, workload: Workload, on_gpu: bool) -> None:
    """Busy is nvidia-smi's utilisation, from one second in until the first client has no more to send."""
    prompts = [[next(_PROMPTS), next(_PROMPTS)] for _ in range(_CLIENTS)]
    samples: list[int] = []

    def send(own_prompts: list[str]) -> None:
        for prompt in own_prompts:
            request(client, row, workload, workload.load_steps, prompt)

    start = time.perf_counter()
    with ThreadPoolExecutor(_CLIENTS) as pool:
        clients = [pool.submit(send, each) for each in prompts]
        time.sleep(1)
        while on_gpu and not any(each.done() for each in clients):
            samples.append(int(nvidia_smi("utilization.gpu")))
            time.sleep(0.05)
        for each in clients:
            each.result()
    rate = 2 * _CLIENTS / (time.perf_counter() - start)
    busy = f"the GPU {mean(samples):.1f}% busy in {len(samples)} samples" if samples else "no sample of a GPU"
    say(f"{name}, Triptych {row}, {_CLIENTS} clients, {workload.load_steps} steps: {rate:.2f} images/s, {busy}")


def nvidia_smi(field: str) -> str:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip()


def served(name: str, folder: Path, rows: list[str], workload: Workload, peers: dict[str, float], on_gpu: bool) -> None:
    models = {}
    for row in rows:
        diffusion = ROWS[row] | ({"gpus": int(100 / len(rows)) / 100} if on_gpu else {})
        # Qwen-Image's VAE is under 2% of its time, which is not worth a minute of compiling here.
        vae = {"compile": on_gpu and row != "eager" and name != "qwen-image"}
        models[row] = {"source": str(folder), "weights": "random", "dtype": "bfloat16", "placement": "together"}
        models[row] |= {"diffusion": diffusion, "vae": vae}
    with (
        serving({"models": models}) as server,
        httpx.Client(base_url=server.url, timeout=400, trust_env=False) as client,
    ):
        say(f"{name}: serving {', '.join(rows)}")
        with ThreadPoolExecutor() as pool:
            warm_ups = [pool.submit(request, client, row, workload, 2, next(_PROMPTS)) for row in rows]
        say(f"{name}: warmed up")
        for row, warm_up in zip(rows, warm_ups, strict=True):
            with going_on(f"{name}, Triptych {row}"), showing_log(server):
                warm_up.result()
                one_client(client, name, row, workload, peers)
                if row == "compiled":
                    eight_clients(client, name, row, workload, on_gpu)
                    repeated_prompt(client, name, row, workload)


@contextmanager
def showing_log(server: Server) -> Iterator[None]:
    try:
        yield
    except Exception:
        print(server.log.read_text()[-3000:], flush=True)
        raise


def main(
    models: Annotated[list[str], typer.Argument(help=", ".join(WORKLOADS))],
    rows: Annotated[str, typer.Option(help=f"Of {', '.join(ROWS)}.")] = "compiled,fp8,cache",
    peers: Annotated[bool, typer.Option(help="Also time diffusers.")] = True,
    tiny: bool = False,
) -> None:
    if not tiny:
        say(nvidia_smi("name"))
    wanted = [row for row in rows.split(",") if row]
    for name in models:
        workload = WORKLOADS[name]
        if tiny:
            workload = replace(workload, side=64, steps=4, rounds=1)
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_config(Path(scratch), name, tiny)
            peer_seconds: dict[str, float] = {}
            if peers:
                spawn = multiprocessing.get_context("spawn")
                with going_on(f"{name}, diffusers"), ProcessPoolExecutor(1, spawn) as process:
                    peer_seconds = process.submit(peer, name, folder, workload, wanted != ["eager"]).result()
            for start in range(0, len(wanted), workload.copies):
                some = wanted[start : start + workload.copies]
                with going_on(f"{name}, the server for {', '.join(some)}"):
                    served(name, folder, some, workload, peer_seconds, not tiny)


if __name__ == "__main__":
    typer.run(main)
