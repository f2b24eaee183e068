"""Reads an adapter's tensors, and writes the decoder's part for vLLM."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from triptych.errors import LoadError
from triptych.models.adapters.source import PREFIX, WEIGHTS, Adapter
from triptych.runtime.checkpoints.weights import open_tensors


def lora_factors(adapter: Adapter, layers: Iterable[str]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """For each layer, `down` [rank, in] and the scaled `up` [out, rank], in float32. Its weight gains up @ down."""
    file = safe_open(adapter.checkpoint.folder(weights=True) / WEIGHTS, "pt")
    for layer in layers:
        down, up = (file.get_tensor(f"{PREFIX}{layer}.lora_{factor}.weight").float() for factor in "AB")
        yield adapter.family_spec.rename(layer), down, up * adapter.scale(layer)


def layer_mismatch(adapter: Adapter, layer: str) -> LoadError:
    return LoadError(
        f"adapter '{adapter.name}' changes {layer}, but the model has no linear layer of that name and size"
    )


def write_decoder_part(adapter: Adapter, base: Path | None, folder: Path) -> Path:
    """Writes an adapter that has only the decoder's layers, because vLLM would refuse the encoder's.

    vLLM silently skips layers that the model lacks, so they are checked against the model's weights in `base`.
    A quantised layer's size cannot be checked.
    """
    stored = open_tensors(base, adapter.family_spec.rename) if base else {}
    tensors: dict[str, Tensor] = {}
    layers = {name.rpartition(".")[0] for name in stored}
    for layer, down, up in lora_factors(adapter, adapter.decoder_layers):
        base_weight = stored.get(f"{layer}.weight")
        if base and layer not in layers:
            raise layer_mismatch(adapter, layer)
        is_float = base_weight and base_weight.get_dtype() in ("F32", "F16", "BF16")
        if base_weight and is_float and base_weight.get_shape() != [len(up), down.shape[1]]:
            raise layer_mismatch(adapter, layer)
        tensors |= {f"{PREFIX}{layer}.lora_A.weight": down, f"{PREFIX}{layer}.lora_B.weight": up}
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    targets = sorted({layer.rpartition(".")[2] for layer in adapter.decoder_layers})
    config = {"peft_type": "LORA", "r": adapter.decoder_rank, "lora_alpha": adapter.decoder_rank}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": targets}))
    return folder
