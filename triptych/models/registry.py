"""The registry of model families. A family's module is imported only by the stages that run it."""

import re
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from triptych.errors import LoadError
from triptych.types import Modality

if TYPE_CHECKING:
    from triptych.models.family import Family
    from triptych.models.model import Model


@dataclass(frozen=True)
class Registration:
    """`encoder_prefixes` begin the names of the encoder's tensors. A text model has none.

    Checkpoints and adapters spell names in several ways, by the version of transformers that saved them. `renames`
    are the patterns and replacements that bring them to one.

    A model that `parses` may be a document parser. Its tokenizer tells whether it is.
    """

    import_path: str = ""
    encoder_prefixes: tuple[str, ...] = ()
    reads: tuple[Modality, ...] = ()
    renames: tuple[tuple[str, str], ...] = ()
    parses: bool = False
    chats: bool = True

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def in_encoder(self, name: str) -> bool:
        return name.startswith(self.encoder_prefixes)


MROPE = Registration(
    "triptych.models.mrope",
    ("visual.", "mlp_AR.", "audio_tower.", "resampler_model."),
    ("image", "video"),
    (
        (r"^thinker\.", ""),
        (r"^model\.(visual|vision_model|vision_tower|mlp_AR|audio_tower|resampler_model)\.", r"\1."),
        (r"^model\.language_model\.", "model."),
        (r"^vision_(model|tower)\.", "visual."),
        *((rf"(spatial|temporal)_linear\.{n}\b", rf"\1_linear.{m}") for n, m in ((0, "fc1"), (2, "fc2"), (3, "ln"))),
    ),
)


def _mrope(name: str, *more: Modality) -> Registration:
    return replace(MROPE, import_path=f"triptych.models.{name}", reads=MROPE.reads + more)


_TEXT = Registration("triptych.models.family:Family")
_IDEFICS3 = Registration(
    "triptych.models.idefics3.family:Idefics3", ("model.vision_model.", "model.connector."), ("image",), parses=True
)
_PARSE = Registration(
    "triptych.models.nemotron_parse.family:NemotronParse", ("encoder.",), ("image",), parses=True, chats=False
)

# By architecture, not model_type: unrelated networks can share a model_type.
FAMILIES = {
    "LlamaForCausalLM": _TEXT,
    "Qwen2ForCausalLM": _TEXT,
    "Qwen3ForCausalLM": _TEXT,
    "Idefics3ForConditionalGeneration": _IDEFICS3,
    "SmolVLMForConditionalGeneration": replace(
        _IDEFICS3, import_path="triptych.models.idefics3.smolvlm:SmolVlm", reads=("image", "video")
    ),
    "RadioMBartPrefixForCausalLM": _PARSE,
    "KeyeForConditionalGeneration": _mrope("keye.family:KeyePreview"),
    "KeyeVL1_5ForConditionalGeneration": _mrope("keye.family:Keye15"),
    "Qwen2VLForConditionalGeneration": _mrope("qwen_vl.family:Qwen2Vl"),
    "Qwen2_5_VLForConditionalGeneration": _mrope("qwen_vl.family:Qwen25Vl"),
    "Qwen3VLForConditionalGeneration": _mrope("qwen_vl.family:Qwen3Vl"),
    "Glm4vForConditionalGeneration": _mrope("glm4v.family:Glm4v"),
    "Ernie4_5_VLMoeForConditionalGeneration": _mrope("ernie.family:ErnieVl"),
    "Ernie4_5_VL_MoeForConditionalGeneration": _mrope("ernie.family:ErnieVl"),
    "Qwen2_5OmniModel": _mrope("qwen_omni.family:Omni", "audio"),
    "Qwen2_5OmniForConditionalGeneration": _mrope("qwen_omni.family:Omni", "audio"),
    "Qwen2_5OmniThinkerForConditionalGeneration": _mrope("qwen_omni.family:Omni", "audio"),
}


def find_family(config: dict[str, Any]) -> Registration | None:
    return next((FAMILIES[name] for name in config.get("architectures") or () if name in FAMILIES), None)


def lookup(config: dict[str, Any]) -> Registration:
    if registration := find_family(config):
        return registration
    architectures = config.get("architectures") or []
    raise LoadError(
        f"config.json names the architectures {architectures}. Choose a diffusers pipeline, or a model with one of "
        f"these: {', '.join(FAMILIES)}"
    )


def open_family(model: "Model") -> "Family":
    family: type[Family] = resolve_name(model.registration.import_path)
    return family(model)
