"""Writes a Qwen3-VL checkpoint with random weights in the published layout, about as fast as the disk takes them."""

import json
import math
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from benchmarks.qwen_models import write_config

INDEX = "model.safetensors.index.json"
_SHARDS = 4
_BFLOAT16_BYTES = 2
# Every matrix repeats this many random values. It is a prime, so that no two rows of a matrix are alike.
_BLOCK_VALUES = 8_388_593

Shapes = dict[str, list[int]]


def write_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    """The index is written last, so a folder that has one is whole."""
    write_config(folder, config)
    with torch.device("meta"):
        model = hf.Qwen3VLForConditionalGeneration(hf.AutoConfig.from_pretrained(folder))
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    shards: dict[str, Shapes] = {}
    total = sum(map(_size, shapes.values()))
    written = 0
    for name, shape in shapes.items():
        file_name = f"model-{written * _SHARDS // total + 1:05}-of-{_SHARDS:05}.safetensors"
        shards.setdefault(file_name, {})[name] = shape
        written += _size(shape)
    noise = _as_bytes(torch.randn(_BLOCK_VALUES, generator=torch.Generator().manual_seed(0)) * 0.02)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda file_name: _write_shard(folder / file_name, shards[file_name], noise), shards))
    weight_map = {name: file_name for file_name, shard in shards.items() for name in shard}
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}))


def _write_shard(path: Path, shapes: Shapes, noise: memoryview) -> None:
    """The safetensors library would need the whole shard in memory first."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, offset + _size(shape)]}
        offset += _size(shape)
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for name, shape in shapes.items():
            is_norm = len(shape) == 1 and name.endswith("weight")
            block = _as_bytes(torch.ones(shape)) if is_norm else noise
            for start in range(0, _size(shape), len(block)):
                file.write(block[: _size(shape) - start])


def _size(shape: list[int]) -> int:
    return math.prod(shape) * _BFLOAT16_BYTES


def _as_bytes(values: torch.Tensor) -> memoryview:
    return memoryview(values.bfloat16().view(torch.uint8).numpy().tobytes())
