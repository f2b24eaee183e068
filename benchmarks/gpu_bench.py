"""`make bench-gpu`: Qwen3-VL's shapes with random weights, on Triptych and on vLLM's own server, on one GPU."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
import typer

from benchmarks import gpu_report
from benchmarks.ceilings import gpu_bytes_a_second, gpu_flops
from benchmarks.gpu_sides import OURS, VLLM, Setup
from benchmarks.gpu_workloads import Workloads
from benchmarks.qwen_models import QWEN3_VL_2B, QWEN3_VL_8B, write_config

MAX_RUNNING = 256


def measure_8b(url: str, rounds: int, images_only: bool) -> dict[str, float]:
    """The keys are those of `gpu_report.ROWS`. A rate is the median of `rounds`."""
    work = Workloads(url)
    work.warm_up()
    figures = {
        "images": median(work.rate(work.photos(256), 128) for _ in range(rounds)),
        "albums": median(work.rate(work.photos(32, 8), 64) for _ in range(rounds)),
    }
    if images_only:
        return figures
    figures["short"] = median(work.rate(work.texts(1000, 40), 16) for _ in range(rounds))
    figures["texts"] = median(work.rate(work.texts(64, 1000), 256) for _ in range(rounds))
    figures["stream"] = 1000 * median(work.ask(work.texts(1, 1000), 128)[0].seconds_a_token() for _ in range(3))
    figures["image"] = 1000 * median(work.ask(work.photos(1), 4)[0].first_token for _ in range(7))
    first_token, token = work.images_beside_streams()
    return figures | {"arriving": 1000 * first_token, "beside": 1000 * token}


def measure_2b(url: str) -> dict[str, float]:
    work = Workloads(url)
    work.warm_up()
    return {"goodput": work.goodput(first_guess=20, seconds=6, log=print)}


def ceilings() -> dict[str, Any]:
    results = {"gpu": torch.cuda.get_device_name(), "flops": gpu_flops(), "bytes_a_second": gpu_bytes_a_second()}
    torch.cuda.empty_cache()
    return results


def main(
    sides: Annotated[str, typer.Option(help=", ".join((VLLM, *OURS)))] = "native,vllm,fp8,on-vllm",
    rounds: int = 2,
    vllm_python: str = sys.executable,
) -> None:
    results = ceilings() | {"rounds": rounds, "sides": {}}
    for side in sides.split(","):
        is_main = side in (VLLM, "native")
        with tempfile.TemporaryDirectory() as folder:
            setup = Setup(write_config(Path(folder), QWEN3_VL_8B), MAX_RUNNING, vllm_python=vllm_python)
            with setup.start(side) as server:
                figures = measure_8b(server.url, rounds, images_only=not is_main)
            if is_main or side == "fp8":
                write_config(Path(folder), QWEN3_VL_2B)
                with setup.start(side) as server:
                    figures |= measure_2b(server.url)
        print(side, figures, flush=True)
        results["sides"][side] = figures
        gpu_report.RAW.write_text(json.dumps(results))
    gpu_report.write(results, Path("docs"))


if __name__ == "__main__":
    typer.run(main)
