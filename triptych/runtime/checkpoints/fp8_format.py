"""Whether a checkpoint's weights are in an FP8 format that we read. This module imports no torch."""

from dataclasses import dataclass
from typing import Any

from triptych.runtime.checkpoints.config import quantization_config
from triptych.runtime.checkpoints.source import Checkpoint, read_json

# GPUs have FP8 from this compute capability on: L4, L40S, H100 and later.
FP8_CAPABILITY = (8, 9)
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")


@dataclass(frozen=True)
class Fp8Format:
    """The tensors themselves show which layers are quantised, and whether a scale is for a tensor, row or block."""

    # The rows and columns of a block. A weight's last blocks may be smaller, so its scales' shape does not give this.
    block: tuple[int, int] | None = None


def fp8_format(checkpoint: Checkpoint) -> Fp8Format | None:
    """None if the checkpoint is not quantised, or is quantised in another way. It may download the small files."""
    settings = quantization_config(checkpoint.config) or {}
    method = settings.get("quant_method")
    if method in ("fp8", "fbgemm_fp8"):
        block = settings.get("weight_block_size")
        return Fp8Format((block[0], block[1]) if block else None)
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if not settings and (path := checkpoint.folder() / "hf_quant_config.json").exists():
        settings = read_json(path)
    algorithm = (settings.get("quantization") or settings).get("quant_algo")
    return Fp8Format() if algorithm in _MODELOPT_ALGORITHMS else None


def _compressed_tensors(settings: dict[str, Any]) -> Fp8Format | None:
    is_sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
    # A transform rotates the weights, so that activations must be rotated too.
    if is_sparse or settings.get("transform_config"):
        return None
    blocks = set()
    groups = (settings.get("config_groups") or {}).values()
    for group in groups:
        weights = group.get("weights") or {}
        is_fp8 = weights.get("type") == "float" and weights.get("num_bits") == 8 and weights.get("symmetric", True)
        if not is_fp8 or weights.get("strategy") not in ("tensor", "channel", "block"):
            return None
        if weights["strategy"] == "block":
            rows, columns = weights["block_structure"]
            blocks.add((rows, columns))
    if not groups or len(blocks) > 1:
        return None
    return Fp8Format(blocks.pop() if blocks else None)
