"""Which path serves a checkpoint: a tuned family, else the generic one, else vLLM with the whole model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from triptych.errors import LoadError
from triptych.models.generic.support import generic_family
from triptych.models.model import Model
from triptych.models.registry import FAMILIES, FamilySpec, find_family
from triptych.runtime.checkpoints.source import Checkpoint, is_hub_outage
from triptych.settings import ModelSettings

FamilyPath = Literal["tuned", "generic", "whole"]
# It returns the family that runs a checkpoint on one path, or raises a `LoadError` with the reason why none does.
FindFamily = Callable[[ModelSettings, Checkpoint], FamilySpec]

# These change their frequencies as a sequence grows, or are not in our RoPE kernels.
_UNTUNED_ROPE_TYPES = ("dynamic", "longrope", "proportional")


@dataclass(frozen=True)
class FamilyChoice:
    """`passed_over` has the reason why each earlier path cannot run the model."""

    model: Model
    path: FamilyPath
    passed_over: dict[FamilyPath, str]


def choose_family(name: str, settings: ModelSettings, checkpoint: Checkpoint, whole_family: FindFamily) -> FamilyChoice:
    """Takes the first path that can run the model with these settings, or the one that `family` names."""
    paths: dict[FamilyPath, FindFamily] = {"tuned": _tuned_family, "generic": _generic_family, "whole": whole_family}
    if settings.family != "auto":
        paths = {settings.family: paths[settings.family]}
    checkpoint = replace(checkpoint, with_code=settings.trust_remote_code)
    reasons: dict[FamilyPath, str] = {}
    for path, find in paths.items():
        try:
            family_spec = find(settings, checkpoint)
        except LoadError as error:
            if is_hub_outage(error):
                raise
            reasons[path] = " ".join(str(error).split()).rstrip(".")
            continue
        model = Model.with_adapters(name, settings, checkpoint, family_spec)
        if path == "generic" and model.has_encoder and (needs_vllm := _needs_vllm(model)):
            reasons[path] = f"it runs a model with images only on the native engine, which rules out {needs_vllm}"
            continue
        return FamilyChoice(model, path, reasons)
    forced = "" if settings.family == "auto" else f" with family: {settings.family}"
    causes = " ".join(f"{path.capitalize()}: {reason}." for path, reason in reasons.items())
    raise LoadError(f"no path runs the architectures {checkpoint.config.get('architectures')}{forced}. {causes}")


def _needs_vllm(model: Model) -> str | None:
    return "engine: vllm" if model.settings.engine == "vllm" else model.needs_vllm


def _tuned_family(settings: ModelSettings, checkpoint: Checkpoint) -> FamilySpec:
    family_spec = find_family(checkpoint.config)
    if family_spec is None:
        raise LoadError("Triptych has no family of its own for it")
    # A parser's output is read only by its tuned family, and on vLLM that family runs none of our decoder.
    stays_on_vllm = family_spec.may_parse and settings.engine == "vllm"
    if not stays_on_vllm and (gap := _tuned_gap(checkpoint.config, family_spec)):
        raise LoadError(f"its family lacks {gap}")
    return family_spec


def _tuned_gap(config: dict[str, Any], family_spec: FamilySpec) -> str | None:
    """What the config asks for and the tuned decoders lack. It reads the JSON, so that planning imports no torch."""
    if config.get("model_type") == "ernie4_5_moe_vl":
        return "the vendor's format. Set revision to transformers' conversion, such as refs/pr/11"
    decoder = config.get("thinker_config") or config
    decoder = decoder.get("text_config") or decoder
    if family_spec.encoder == FAMILIES["Idefics3ForConditionalGeneration"].encoder:
        decoder_type = decoder.get("model_type", "llama")
        if decoder_type not in ("llama", "qwen2", "qwen3"):
            return f"the decoder type '{decoder_type}'"
    if decoder.get("hidden_act", "silu") != "silu":
        return f"hidden_act '{decoder['hidden_act']}'"
    if _has_sliding_windows(decoder):
        return "sliding-window attention"
    rope = decoder.get("rope_scaling") or decoder.get("rope_parameters") or {}
    rope_type = rope.get("rope_type") or rope.get("type")
    return f"rope_type '{rope_type}'" if rope_type in _UNTUNED_ROPE_TYPES else None


def _has_sliding_windows(decoder: dict[str, Any]) -> bool:
    if decoder.get("layer_types"):
        return "sliding_attention" in decoder["layer_types"]
    # In Qwen's older configs, the layers from `max_window_layers` on have a window.
    has_late_layers = decoder.get("max_window_layers", 0) < decoder.get("num_hidden_layers", 1)
    return bool(decoder.get("use_sliding_window") and decoder.get("sliding_window", True) and has_late_layers)


def _generic_family(settings: ModelSettings, checkpoint: Checkpoint) -> FamilySpec:
    return generic_family(checkpoint, settings)
