"""The registry of model families. A family's module is imported only by the stages that run it."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from triptych.errors import LoadError

if TYPE_CHECKING:
    from triptych.families.base import Family
    from triptych.model import Model


@dataclass(frozen=True)
class Registration:
    """`encoder_prefixes` begin the names of the encoder's tensors in a checkpoint. A text model has none."""

    import_path: str
    encoder_prefixes: tuple[str, ...] = ()


_TEXT = Registration("triptych.families.base:Family")
_IDEFICS3 = Registration("triptych.families.idefics3:Idefics3", ("model.vision_model.", "model.connector."))

# By architecture, not model_type: unrelated networks can share a model_type.
FAMILIES = {
    "LlamaForCausalLM": _TEXT,
    "Qwen2ForCausalLM": _TEXT,
    "Qwen3ForCausalLM": _TEXT,
    "Idefics3ForConditionalGeneration": _IDEFICS3,
    "SmolVLMForConditionalGeneration": _IDEFICS3,
    "RadioMBartPrefixForCausalLM": Registration("triptych.families.nemotron_parse:NemotronParse", ("encoder.",)),
}


def lookup(config: dict[str, Any]) -> Registration:
    architectures = config.get("architectures") or []
    for architecture in architectures:
        if architecture in FAMILIES:
            return FAMILIES[architecture]
    raise LoadError(f"config.json names the architectures {architectures}; supported are {', '.join(FAMILIES)}")


def open_family(model: "Model") -> "Family":
    family: type[Family] = resolve_name(model.registration.import_path)
    return family(model)
