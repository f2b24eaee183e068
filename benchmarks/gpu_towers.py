"""Keye-VL's and Nemotron Parse's towers at full size, seeded, against their floors on one GPU.

A floor is the layers' products at the matmul ceiling, and their attention alone. `--rehearse` shrinks it for a CPU.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import typer

from benchmarks import keye_model, parse_model
from benchmarks.ceilings import DEVICE, ON_GPU, gpu_flops, seconds
from triptych.kinds import resolve_model
from triptych.models.family import Family
from triptych.runtime.devices.device import claim
from triptych.runtime.devices.encoder_tuning import fastest_attention, tune_encoder
from triptych.settings import ModelSettings


def loaded(folder: Path) -> Any:
    family: Any = Family(resolve_model("seeded", ModelSettings(source=str(folder), weights="random")).model)
    device = claim("encoder", "bfloat16", float(ON_GPU), folder)
    tune_encoder(tower := family.encoder.load(device), device)
    return tower


def compare(tower: Any, config: Any, pixels: tuple[int, ...], count: int, tokens: int) -> None:
    """For `count` pieces of the shape `pixels`, each with `tokens` tokens."""
    pieces = [torch.randint(256, pixels, dtype=torch.uint8, device=DEVICE) for _ in range(count)]
    qkv = torch.randn(3, count, config.heads, tokens, config.width // config.heads, device=DEVICE).bfloat16()
    flops = 2 * count * tokens * config.layers * config.width * (4 * config.width + 2 * config.mlp_width)
    with fastest_attention():
        attention = seconds(lambda: [F.scaled_dot_product_attention(*qkv) for _ in range(config.layers)])
        products, taken = flops / gpu_flops(), seconds(lambda: tower(pieces))
        print(f"{type(tower).__name__}, {count} x {tokens:,} tokens: {taken * 1000:.1f} ms", end=", ")
        print(f"{taken / (products + attention):.2f}x its floor of {products * 1000:.1f} + {attention * 1000:.1f} ms")
        with torch.inference_mode(), torch.profiler.profile() as profile:
            tower(pieces)
    print(profile.key_averages().table(f"self_{'device' if ON_GPU else 'cpu'}_time_total", row_limit=12), flush=True)


def main(rehearse: bool = False) -> None:
    side, page = (8, (64, 64)) if rehearse else (64, (1754, 1240))  # A4 at 150 dpi
    with tempfile.TemporaryDirectory() as folder:
        tower = loaded(keye_model.write_config(Path(folder), "Keye", layers=1 if rehearse else None))
    config = tower.embeddings.config
    compare(tower, config, (1, 3, side * config.patch, side * config.patch), 8, side**2)
    with tempfile.TemporaryDirectory() as folder:
        tower = loaded(parse_model.write_config(Path(folder)))
    rows, columns = tower.config.grid(*page)
    compare(tower, tower.config, (3, *page), 3, tower.config.prefix_tokens + rows * columns)


if __name__ == "__main__":
    typer.run(main)
