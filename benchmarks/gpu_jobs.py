"""A seeded full-size model on one GPU: a job from files to Parquet, against its bare stages fed from memory."""

import asyncio
import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import typer

from benchmarks import keye_model, parse_model, pdfs
from benchmarks.client import new_images
from benchmarks.jobs import TRIPTYCH, committed_rate, steady_rate, write_config
from graphs.jobs.job import caption_job, parse_job
from triptych.chat.decoder import Decoder
from triptych.chat.encoder import Encoder
from triptych.chat.processor import MediaProcessor
from triptych.engines.choice import open_engine
from triptych.jobs.items import Item
from triptych.jobs.work import Work
from triptych.media.pages.source import PageSource
from triptych.models.family import Family
from triptych.runtime.devices.device import claim
from triptych.types import Document


def bare_rate(task: str, config: Path, files: list[Path], count: int, tokens: int) -> float:
    """The encoder and the decoder in one process, with every row's pixels ready."""
    job: Any = (
        caption_job(config, None, None, "auto", None, tokens) if task == "caption" else parse_job(config, None, tokens)
    )
    steps, share = job.steps, 0.9 * torch.cuda.is_available()
    media, family = (
        MediaProcessor(steps.model, job.config.limits, PageSource(job.config.limits, 8)),
        Family(steps.model),
    )

    def prepared(n: int) -> Work:
        data = files[n % len(files)].read_bytes()
        return steps.prepare(
            media, Work("", Item(""), {"page": n}), data if task == "caption" else Document("", 0, data)
        )

    with ThreadPoolExecutor(8) as pool:
        works = pool.map(prepared, range(count))
        encoder = Encoder(family, claim("encoder", "auto", share, config.parent))
        decoder = Decoder(family.processor, open_engine(family, share, config.parent, print))
    waiting, times = iter(list(works)), []

    async def worker(turn: asyncio.Semaphore) -> None:
        for work in waiting:
            async with turn:
                work = await steps.encode(encoder, work)
            await steps.decode(decoder, work)
            times.append(time.monotonic())

    async def run() -> None:
        turn = asyncio.Semaphore(8)
        await asyncio.gather(*(worker(turn) for _ in range(2 * steps.model.settings.decoder.max_running)))

    asyncio.run(run())
    return steady_rate(times, [1] * count)


def main(task: Literal["caption", "parse"], count: int = 800, tokens: int = 128, smaller: str = "{}") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source, inputs, output = (Path(scratch, name) for name in ("model", "in", "out"))
        for folder in (source, inputs):
            folder.mkdir()
        if task == "caption":
            keye_model.write_config(source, "Keye", **json.loads(smaller))
            for n, image in enumerate(new_images(np.random.default_rng(0), count, (672, 672))):
                image.save(inputs / f"{n}.jpg")
        else:
            parse_model.write_config(source, **json.loads(smaller))
            (inputs / "a.pdf").write_bytes(pdfs.pdf([pdfs.text(pdfs.prose(seed)) for seed in range(count)]))
        model = {"source": str(source), "weights": "random", "decoder": {"drafters": []}}
        config = write_config(Path(scratch, "config.yaml"), seeded=model)
        command = [*TRIPTYCH, task, inputs, "--output", output, "--config", config, "--max-tokens", tokens]
        subprocess.run(list(map(str, command)), check=True)
        print(f"Job: {(ours := committed_rate(output)):.2f} rows a second", flush=True)
        bare = bare_rate(task, config, sorted(inputs.iterdir()), count, tokens)
    print(f"Bare stages: {bare:.2f} rows a second; the job reaches {ours / bare:.0%}")


if __name__ == "__main__":
    typer.run(main)
