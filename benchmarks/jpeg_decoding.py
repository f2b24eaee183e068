"""What `jpeg_decoding: reduced` saves in `media`, and what it changes in the pixels and in SmolVLM2's answers.

python -m benchmarks.jpeg_decoding PHOTO.jpg...
"""

import asyncio
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import typer

from benchmarks import agreement, qwen_models
from benchmarks.stock import CAPTIONER
from triptych.types import Sizing

_ROUNDS = 5


def prepare(source: str, photos: list[bytes], detail: Sizing, **keys: Any) -> tuple[float, np.ndarray]:
    """Returns the CPU seconds for a photo, and all the pixels that the encoder would get."""
    family = agreement.load_family(source, **keys)
    media = agreement.load_media(family)
    sources = [family.model.media_source(data, detail) for data in photos]
    seconds = []
    for _ in range(_ROUNDS):
        start = time.process_time()
        pieces = [piece for each in sources for piece in media.prepare(each)[1]]
        seconds.append((time.process_time() - start) / len(photos))
    return median(seconds), np.concatenate([piece.ravel() for piece in pieces]).astype(np.int16)


def compare_pixels(name: str, source: str, photos: list[bytes], detail: Sizing, **keys: Any) -> None:
    slow, full = prepare(source, photos, detail, **keys)
    fast, reduced = prepare(source, photos, detail, jpeg_decoding="reduced", **keys)
    error = np.abs(full - reduced)
    print(f"{name}: {slow * 1000:.0f} ms in full, and {fast * 1000:.0f} ms reduced;", end=" ")
    print(f"values differ by {error.mean():.2f} on average, and by {error.max()} at most", flush=True)


async def compare_tokens(photos: list[bytes]) -> None:
    full = agreement.load_family(CAPTIONER)
    reduced = agreement.load_family(CAPTIONER, jpeg_decoding="reduced")
    encoder = agreement.load_encoder(full)
    with closing(agreement.load_engine(full)) as engine:
        questions = await agreement.about_images(full, encoder, photos, "low")
        answers = await agreement.greedy_answers(engine, questions, full.processor.vocabulary.stop_token_ids)
        questions = await agreement.about_images(reduced, encoder, photos, "low")
        kept = await agreement.kept_tokens(engine, questions, answers)
    print(f"SmolVLM2, low: {kept} of {sum(map(len, answers))} tokens are those of the full decoding")


def main(paths: list[Path]) -> None:
    photos = [path.read_bytes() for path in paths]
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        qwen = str(qwen_models.write_config(Path(folder), qwen_models.QWEN3_VL_2B))
        compare_pixels("Qwen3-VL", qwen, photos, "auto", weights="random")
        for max_pixels in (2_000_000, 700_000):
            compare_pixels(f"Qwen3-VL, {max_pixels:,}", qwen, photos, "auto", weights="random", max_pixels=max_pixels)
    compare_pixels("SmolVLM2", CAPTIONER, photos, "auto")
    compare_pixels("SmolVLM2, low", CAPTIONER, photos, "low")
    asyncio.run(compare_tokens(photos))


if __name__ == "__main__":
    typer.run(main)
