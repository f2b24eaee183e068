"""The registry of model families. A family's module is imported only by the stages that run it."""

import re
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from triptych.errors import LoadError
from triptych.types import Kind

if TYPE_CHECKING:
    from triptych.families.base import Family
    from triptych.model import Model


@dataclass(frozen=True)
class Registration:
    """`encoder_prefixes` begin the names of the encoder's tensors. A text model has none.

    Checkpoints and adapters spell names in several ways, by the version of transformers that saved them. `renames`
    are the patterns and replacements that bring them to one.

    A model that `draws` has a diffusion stage.
    """

    import_path: str
    encoder_prefixes: tuple[str, ...] = ()
    reads: tuple[Kind, ...] = ()
    renames: tuple[tuple[str, str], ...] = ()
    draws: bool = False
    chats: bool = True

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def in_encoder(self, name: str) -> bool:
        return name.startswith(self.encoder_prefixes)


MROPE = Registration(
    "triptych.families.mrope",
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


def _mrope(name: str, *more: Kind) -> Registration:
    return replace(MROPE, import_path=f"{MROPE.import_path}.{name}", reads=MROPE.reads + more)


_TEXT = Registration("triptych.families.base:Family")
_IDEFICS3 = Registration("triptych.families.idefics3:Idefics3", ("model.vision_model.", "model.connector."), ("image",))
_PARSE = Registration("triptych.families.nemotron_parse:NemotronParse", ("encoder.",), ("image",), chats=False)
_HUNYUAN = Registration(
    "triptych.families.hunyuan.family:HunyuanImage3",
    ("vision_model.", "vision_aligner.", "vae.encoder.", "patch_embed.", "time_embed.", "timestep_emb."),
    ("image",),
    draws=True,
)
# A diffusers pipeline has no family, and no decoder.
PIPELINE = Registration("", draws=True, chats=False)

# By architecture, not model_type: unrelated networks can share a model_type.
FAMILIES = {
    "LlamaForCausalLM": _TEXT,
    "Qwen2ForCausalLM": _TEXT,
    "Qwen3ForCausalLM": _TEXT,
    "Idefics3ForConditionalGeneration": _IDEFICS3,
    "SmolVLMForConditionalGeneration": replace(
        _IDEFICS3, import_path="triptych.families.smolvlm:SmolVlm", reads=("image", "video")
    ),
    "RadioMBartPrefixForCausalLM": _PARSE,
    "HunyuanImage3ForCausalMM": _HUNYUAN,
    "KeyeForConditionalGeneration": _mrope("keye:KeyePreview"),
    "KeyeVL1_5ForConditionalGeneration": _mrope("keye:Keye15"),
    "Qwen2VLForConditionalGeneration": _mrope("qwen:Qwen2Vl"),
    "Qwen2_5_VLForConditionalGeneration": _mrope("qwen:Qwen25Vl"),
    "Qwen3VLForConditionalGeneration": _mrope("qwen:Qwen3Vl"),
    "Glm4vForConditionalGeneration": _mrope("glm:Glm4v"),
    "Ernie4_5_VLMoeForConditionalGeneration": _mrope("ernie:ErnieVl"),
    "Ernie4_5_VL_MoeForConditionalGeneration": _mrope("ernie:ErnieVl"),
    "Qwen2_5OmniModel": _mrope("omni:Omni", "audio"),
    "Qwen2_5OmniForConditionalGeneration": _mrope("omni:Omni", "audio"),
    "Qwen2_5OmniThinkerForConditionalGeneration": _mrope("omni:Omni", "audio"),
}


def lookup(config: dict[str, Any]) -> Registration:
    architectures = config.get("architectures") or []
    for architecture in architectures:
        if architecture in FAMILIES:
            return FAMILIES[architecture]
    raise LoadError(
        f"config.json names the architectures {architectures}. Choose a diffusers pipeline, or a model with one of "
        f"these: {', '.join(FAMILIES)}"
    )


def open_family(model: "Model") -> "Family":
    family: type[Family] = resolve_name(model.registration.import_path)
    return family(model)
