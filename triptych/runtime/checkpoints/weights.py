"""Fills a network's tensors from safetensors files, or with random weights."""

import zlib
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from triptych.errors import LoadError
from triptych.runtime.checkpoints.config import read_config_file
from triptych.runtime.checkpoints.experts import in_stored_layout
from triptych.runtime.fp8 import FP8
from triptych.runtime.linear import MergedLinear

# A copy to a GPU faults the file's pages in, and stages them, on one core. On a CPU, torch uses all its threads.
_GPU_COPY_THREADS = 4


def slots(module: nn.Module, rename: Callable[[str], str]) -> dict[str, Tensor]:
    """Maps each name in a checkpoint to the tensor that it fills. A `MergedLinear` has a slot for each part."""
    return {rename(name): tensor for name, tensor in _slots(module)}


def _slots(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A layer with a `stored` method says itself how its parameters are laid out in a checkpoint."""
    covered = set()
    for path, layer in module.named_modules():
        for name, view in getattr(layer, "stored", tuple)():
            covered.add(view.untyped_storage())
            yield f"{path}.{name}", view
    for name, parameter in module.named_parameters():
        path, _, leaf = name.rpartition(".")
        layer = module.get_submodule(path)
        if isinstance(layer, MergedLinear):
            parent = path.rpartition(".")[0]
            for part, rows in zip(layer.parts, parameter.data.split(list(layer.parts.values())), strict=True):
                yield f"{parent}.{part}.{leaf}", rows
        elif parameter.untyped_storage() not in covered:
            yield name, parameter.data


def open_tensors(folder: Path, rename: Callable[[str], str]) -> dict[str, Any]:
    """Returns a lazy slice of each tensor in the folder, under the name that `rename` gives it."""
    try:
        files = [safe_open(path, "pt") for path in _weight_files(folder)]
    except (OSError, SafetensorError) as error:
        raise LoadError(f"cannot read the weights in {folder}: {error}") from error
    return {rename(name): file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)


def load(stored: dict[str, Any], targets: dict[str, Tensor], skip: Callable[[str], bool]) -> None:
    """Read only `targets`. Every other tensor in the files must be one to `skip`, such as another stage's."""
    targets = in_stored_layout(targets, stored)
    _refuse("lacks", targets.keys() - stored.keys())
    _refuse("has unexpected", [name for name in stored if name not in targets and not skip(name)])
    for name, target in targets.items():
        if (shape := stored[name].get_shape()) != list(target.shape):
            raise LoadError(f"tensor {name} is {shape}, but config.json implies {list(target.shape)}")

    @torch.inference_mode()
    def fill(name: str) -> None:
        # An FP8 target takes a `ScaledWeight`'s values as they are stored.
        source = stored[name].values if targets[name].dtype == FP8 else stored[name]
        targets[name].copy_(source[...])

    if any(target.is_cuda for target in targets.values()):
        with ThreadPoolExecutor(_GPU_COPY_THREADS) as pool:
            list(pool.map(fill, targets))
    else:
        for name in targets:
            fill(name)


def seed(targets: dict[str, Tensor]) -> None:
    """Fills each tensor at random, with its name as the seed. Activations stay near 1, so timings are realistic."""
    for name, target in targets.items():
        generator = torch.Generator(target.device).manual_seed(zlib.crc32(name.encode()))
        if target.dtype == FP8:
            values = torch.empty_like(target, dtype=torch.bfloat16)
            seed({name: values})
            target.copy_(values)
        elif target.dim() > 1:
            fan_in = target.shape[-1] if ".experts." in name else target[0].numel()
            target.normal_(0, fan_in**-0.5, generator=generator)
        else:
            target.normal_(0 if name.endswith("bias") else 1, 0.02, generator=generator)


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if (index := folder / "model.safetensors.index.json").exists():
        return [folder / name for name in sorted(set(read_config_file(index)["weight_map"].values()))]
    raise LoadError(f"{folder} has no model.safetensors or model.safetensors.index.json; only safetensors are read")


def _refuse(problem: str, names: Collection[str]) -> None:
    if names:
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise LoadError(f"the checkpoint {problem} tensors: {', '.join(sorted(names)[:5])}{more}")
