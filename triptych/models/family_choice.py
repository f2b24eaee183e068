"""Which family serves a checkpoint."""

from typing import Any

from triptych.errors import LoadError
from triptych.models.registry import FAMILIES, FamilySpec, find_family


def resolve_family(config: dict[str, Any]) -> FamilySpec:
    """A causal language model that is not registered gets a family with only a processor, and so takes only text."""
    if spec := find_family(config):
        return spec
    architectures = config.get("architectures") or []
    if any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in architectures):
        return FamilySpec()
    raise LoadError(
        f"config.json names the architectures {architectures}. Choose a diffusers pipeline, or a model with one of "
        f"these: {', '.join(FAMILIES)}. Other text models (...ForCausalLM) run with Triptych's [vllm] extra"
    )


def no_native_decoder(config: dict[str, Any], why_not_vllm: str) -> LoadError:
    """The refusal of a model that only vLLM can run, where vLLM cannot be used."""
    native = [name for name, spec in FAMILIES.items() if spec.native_decoder]
    return LoadError(
        f"config.json names the architectures {config.get('architectures')}, which only vLLM can run, but "
        f"{why_not_vllm}. Use Triptych's [vllm] extra with engine: auto, or choose a model that the native engine "
        f"runs, with one of these: {', '.join(native)}"
    )
