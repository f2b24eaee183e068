"""Loads a pipeline, or some of its components. Only safetensors are read, and no code from the checkpoint runs."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from safetensors import SafetensorError, safe_open
from torch import nn

from triptych.errors import LoadError
from triptych.models.model import Model
from triptych.runtime.devices.memory import check_memory

# Prefixes of the names of the components that have weights.
_NETWORKS = ("text_encoder", "unet", "transformer", "vae", "safety_checker")
STAGE_COMPONENTS = {
    "encoder": ("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"),
    "diffusion": ("unet", "transformer"),
    "vae": ("vae", "safety_checker", "feature_extractor"),
}


def _component_names(model: Model) -> list[str]:
    """In model_index.json, a component is [library, class], or [null, null] if it is absent."""
    return [name for name, value in model.checkpoint.config.items() if isinstance(value, list) and value[0]]


def download(model: Model, skipped: Collection[str] = ()) -> Path:
    checkpoint = model.checkpoint
    variant = model.settings.diffusion.variant
    if not checkpoint.on_hub:
        return Path(checkpoint.source)
    options = dict[str, Any](revision=checkpoint.revision, variant=variant, use_safetensors=True)

    def looks_complete(folder: Path) -> bool:
        return all(
            any(folder.glob(f"{name}/*.safetensors" if name.startswith(_NETWORKS) else f"{name}/*"))
            for name in _component_names(model)
            if name not in skipped
        )

    return checkpoint.snapshot(
        lambda: DiffusionPipeline.download(checkpoint.source, **options, **dict.fromkeys(skipped)), looks_complete
    )


def load_pipeline(
    model: Model, dtype: torch.dtype | dict[str, torch.dtype], components: Collection[str] | None = None
) -> Any:
    """Loads onto the CPU. If `components` are named, all others except the scheduler are None.

    `dtype` may be a dict by component, with a `default`.
    """
    settings = model.settings
    listed = _component_names(model)
    others = [name for name in listed if components is not None and name not in (*components, "scheduler")]
    # diffusers applies a LoRA only to a pipeline that has all the networks that it could change.
    loras = settings.diffusion.loras if components != STAGE_COMPONENTS["vae"] else ()
    skipped = [
        name for name in others if not (loras and name in STAGE_COMPONENTS["encoder"] + STAGE_COMPONENTS["diffusion"])
    ]
    if "safety_checker" in listed and not settings.vae.safety_checker:
        skipped.append("safety_checker")
    options = dict[str, Any](dict.fromkeys(skipped), variant=settings.diffusion.variant, use_safetensors=True)
    if "safety_checker" in skipped and "requires_safety_checker" in model.checkpoint.config:
        options["requires_safety_checker"] = False
    folder = download(model, skipped)
    if not torch.cuda.is_available():
        check_memory(sum(_min_weight_bytes(folder / name) for name in listed if name not in skipped))
    try:
        pipeline = DiffusionPipeline.from_pretrained(folder, torch_dtype=dtype, trust_remote_code=False, **options)
    except (OSError, ValueError, AttributeError) as error:
        raise LoadError(f"diffusers cannot load the pipeline: {error}") from error
    pipeline.set_progress_bar_config(disable=True)
    if loras:
        _fuse_loras(pipeline, model)
    pipeline.register_modules(**dict.fromkeys(others))
    if settings.vae.tiling and (components is None or "vae" in components):
        pipeline.vae.enable_tiling()
    return pipeline


def _min_weight_bytes(folder: Path) -> int:
    """The size of a component's weights in 16 bits. Several variants of the same tensor count once."""
    sizes = dict[str, int]()
    for path in folder.glob("*.safetensors"):
        with suppress(SafetensorError), safe_open(path, "pt") as file:
            sizes |= {name: 2 * math.prod(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    return sum(sizes.values())


def networks(pipeline: Any) -> dict[str, nn.Module]:
    return {name: component for name, component in pipeline.components.items() if isinstance(component, nn.Module)}


def control_token_pattern(pipeline: Any) -> re.Pattern[str]:
    """Matches just after the `<` of each control token of the pipeline's tokenizers, such as <|im_end|> or <pad>."""
    added = {
        token for component in pipeline.components.values() for token in getattr(component, "added_tokens_encoder", ())
    }
    endings = [re.escape(token[1:]) for token in added if re.fullmatch(r"<\|.+\|>|</?(s|pad|unk|extra_id_\d+)>", token)]
    return re.compile(f"(?<=<)(?={'|'.join(endings) or '(?!)'})", re.IGNORECASE)


def escape_control_tokens(prompt: str | None, control: re.Pattern[str]) -> str | None:
    """A pipeline tokenises its prompt itself, so a space is inserted to keep a typed control token plain text."""
    return prompt and control.sub(" ", prompt)


def _fuse_loras(pipeline: Any, model: Model) -> None:
    loras = {f"lora{number}": lora for number, lora in enumerate(model.settings.diffusion.loras)}
    for name, lora in loras.items():
        options = lora.model_dump(include={"weight_name", "revision"})
        pipeline.load_lora_weights(str(Path(lora.source).expanduser()), name, use_safetensors=True, **options)
        if not any(name in names for names in pipeline.get_list_adapters().values()):
            raise LoadError(f"the LoRA {lora.source} changes no layer of this pipeline")
    pipeline.set_adapters(list(loras), [lora.scale for lora in loras.values()])
    pipeline.fuse_lora(adapter_names=list(loras))
    pipeline.unload_lora_weights()
