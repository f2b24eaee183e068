"""A pinned adapter, and the layers that it changes. This module imports no torch, so the ingress can use it."""

import math
import re
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError, safe_open

from triptych.errors import LoadError
from triptych.models.registry import FamilySpec
from triptych.runtime.checkpoints.source import Checkpoint, resolve
from triptych.settings import Source

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."

# peft's variants that compute something other than a plain low-rank sum.
_VARIANTS = ("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication", "fan_in_fan_out")
# These train against base weights that they have changed.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq")


@dataclass(frozen=True)
class Adapter:
    """Layers map their names in the adapter to their ranks. `family_spec.rename` gives their names in the model."""

    name: str
    checkpoint: Checkpoint
    family_spec: FamilySpec
    encoder_layers: dict[str, int]
    decoder_layers: dict[str, int]

    @classmethod
    def resolve(cls, name: str, source: Source, family_spec: FamilySpec) -> "Adapter":
        try:
            checkpoint = resolve(source.source, source.revision, "adapter_config.json")
            _check_config(checkpoint.config)
            ranks = _ranks(checkpoint)
        except LoadError as error:
            raise LoadError(f"adapter '{name}': {error}") from error
        encoder = {
            layer: rank for layer, rank in ranks.items() if family_spec.is_encoder_tensor(family_spec.rename(layer))
        }
        decoder = {layer: rank for layer, rank in ranks.items() if layer not in encoder}
        return cls(name, checkpoint, family_spec, encoder, decoder)

    @property
    def decoder_rank(self) -> int:
        return max(self.decoder_layers.values())

    def scale(self, layer: str) -> float:
        config = self.checkpoint.config
        rank = (self.encoder_layers | self.decoder_layers)[layer]
        patterns = (config.get("alpha_pattern") or {}).items()
        alpha = next((a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key})", layer)), config["lora_alpha"])
        return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _check_config(config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA" or "lora_alpha" not in config:
        raise LoadError(f"peft_type is {config.get('peft_type')}, and only LORA, with a lora_alpha, is supported")
    faults = [key for key in _VARIANTS if config.get(key)]
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        faults.append(f"init_lora_weights '{config['init_lora_weights']}'")
    if faults:
        raise LoadError(f"{faults[0]} is not supported; merge the adapter into a checkpoint")


def _ranks(checkpoint: Checkpoint) -> dict[str, int]:
    try:
        file = safe_open(checkpoint.folder(weights=True) / WEIGHTS, "numpy")
    except (OSError, SafetensorError) as error:
        raise LoadError(f"cannot read {WEIGHTS}; only safetensors are read: {error}") from error
    names = set(file.keys())
    ranks = {}
    for name in sorted(names):
        match = re.fullmatch(rf"{re.escape(PREFIX)}(.+)\.lora_[AB]\.weight", name)
        pair = [f"{PREFIX}{match[1]}.lora_{factor}.weight" for factor in "AB"] if match else []
        if not match or not names.issuperset(pair) or match[1].endswith("lm_head"):
            raise LoadError(
                f"tensor {name} is not supported: only LoRA on linear layers other than lm_head is. "
                "Merge the adapter into a checkpoint"
            )
        ranks[match[1]] = file.get_slice(pair[0]).get_shape()[0]
    if not ranks:
        raise LoadError(f"{WEIGHTS} has no tensors")
    return ranks
