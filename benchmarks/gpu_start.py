"""The time from a server's command to its first answer about an image, for Triptych and for vLLM's own server.

The model has Qwen3-VL-8B's shape, with 17.5 GB of random weights in safetensors files. Each side first starts once
without being timed, which fills its caches of compiled kernels. `--tiny` is a rehearsal on a CPU, whose numbers mean
nothing.
"""

import os
import sys
import tempfile
import time
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.client import ask_all, image_part, new_images
from benchmarks.gpu_sides import VLLM
from benchmarks.qwen_models import QWEN3_VL_8B
from benchmarks.random_checkpoint import INDEX, write_checkpoint
from benchmarks.server import Server, serving, stock_vllm

_SIDES = (VLLM, "native")
_MAX_RUNNING = 256
_ANSWER_TOKENS = 8
_TINY_TEXT = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 3,
    "vocab_size": 512,
}
_TINY_VISION = {"depth": 3, "deepstack_visual_indexes": [0], "hidden_size": 64, "num_heads": 2, "out_hidden_size": 128}


def write_model(folder: Path, tiny: bool) -> None:
    config = dict(QWEN3_VL_8B)
    if tiny:
        config["text_config"] = config["text_config"] | _TINY_TEXT
        config["vision_config"] = config["vision_config"] | _TINY_VISION
    started = time.perf_counter()
    write_checkpoint(folder, config)
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    print(f"Wrote {size / 1e9:.2f} GB to {folder} in {time.perf_counter() - started:.1f} s", flush=True)


def evict(folder: Path) -> None:
    """Asks Linux to drop the weights from its page cache. It has no effect on a file system that is in memory."""
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(side: str, folder: Path, vllm_python: str, tiny: bool) -> AbstractContextManager[Server]:
    """Both sides allow the same batch. vLLM has one API server, and is spared its profiling of a video."""
    if side != VLLM:
        model = {"source": str(folder), "engine": "native", "decoder": {"max_running": _MAX_RUNNING}}
        return serving({"models": {"stock": model}})
    options = ["--max-num-seqs", str(_MAX_RUNNING), "--max-model-len", "2048" if tiny else "32768"]
    options += ["--limit-mm-per-prompt", '{"image": 8, "video": 0}']
    if tiny:
        options += ["--enforce-eager", "--kv-cache-memory-bytes", str(2**26), "--gpu-memory-utilization", "0.1"]
        options += ["--mm-processor-kwargs", '{"max_pixels": 786432}']
    return stock_vllm(str(folder), *options, env={"VLLM_PLUGINS": ""}, python=vllm_python)


def first_answer(server: AbstractContextManager[Server], content: list[Any], logs: Path | None) -> tuple[float, float]:
    """Returns the seconds until the server was healthy, and until its answer had ended."""
    started = time.perf_counter()
    with server as running:
        healthy = time.perf_counter()
        [trace] = ask_all(running.url, "stock", [content], _ANSWER_TOKENS)
        if logs:
            logs.write_text(running.log.read_text())
    return healthy - started, trace.arrivals[-1][0] - started


def main(
    sides: Annotated[str, typer.Option(help=", ".join(_SIDES))] = ",".join(_SIDES),
    folder: Annotated[Path | None, typer.Option(help="Keep the model here, or reuse the one that is here.")] = None,
    warm_up: Annotated[bool, typer.Option(help="Start each side once before it is timed.")] = True,
    from_disk: Annotated[bool, typer.Option(help="Drop the weights from the page cache before a timed start.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Timed starts of each side.")] = 1,
    logs: Annotated[Path | None, typer.Option(help="A folder for each side's last output.")] = None,
    vllm_python: str = sys.executable,
    tiny: bool = False,
) -> None:
    if unknown := set(sides.split(",")) - set(_SIDES):
        raise typer.BadParameter(f"the sides are {' and '.join(_SIDES)}, and not {', '.join(sorted(unknown))}")
    [image] = new_images(np.random.default_rng(0), 1, (1024, 768))
    content = [image_part(image, "auto", "JPEG"), {"type": "text", "text": "What is in this picture?"}]
    if logs:
        logs.mkdir(parents=True, exist_ok=True)
    medians = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = folder or Path(temporary)
        if not (folder / INDEX).exists():
            write_model(folder, tiny)
        for side in sides.split(","):
            log = logs and logs / f"{side}.log"
            if warm_up:
                _, seconds = first_answer(start(side, folder, vllm_python, tiny), content, log)
                print(f"{side}: the warming start, which does not count, answered after {seconds:.1f} s", flush=True)
            times = []
            for _ in range(rounds):
                if from_disk:
                    evict(folder)
                healthy, seconds = first_answer(start(side, folder, vllm_python, tiny), content, log)
                print(f"{side}: healthy after {healthy:.1f} s, first answer after {seconds:.1f} s", flush=True)
                times.append(seconds)
            medians[side] = median(times)
    if len(medians) == len(_SIDES):
        print(f"Triptych took {medians['native'] / medians[VLLM]:.2f} of vLLM's time")


if __name__ == "__main__":
    typer.run(main)
