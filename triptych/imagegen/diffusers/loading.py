"""A pipeline, or one stage's part of it. Only safetensors are read, and no code from the checkpoint runs."""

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

_SAFETY = ("safety_checker", "feature_extractor")
_NETWORKS = ("text_encoder", "unet", "transformer", "vae", "safety_checker")
PARTS = {
    "encoder": ("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"),
    "diffusion": ("unet", "transformer"),
    "vae": ("vae", *_SAFETY),
}


def download(model: Model, without: Collection[str] = ()) -> Path:
    checkpoint, variant = model.checkpoint, model.settings.diffusion.variant
    if not checkpoint.on_hub:
        return Path(checkpoint.source)
    options = dict[str, Any](revision=checkpoint.revision, variant=variant, use_safetensors=True)

    def looks_complete(folder: Path) -> bool:
        listed = [name for name, value in checkpoint.config.items() if isinstance(value, list) and value[0]]
        return all(
            any(folder.glob(f"{name}/*.safetensors" if name.startswith(_NETWORKS) else f"{name}/*"))
            for name in listed
            if name not in without
        )

    return checkpoint.snapshot(
        lambda: DiffusionPipeline.download(checkpoint.source, **options, **dict.fromkeys(without)), looks_complete
    )


def load_pipeline(
    model: Model, dtype: torch.dtype | dict[str, torch.dtype], parts: Collection[str] | None = None
) -> Any:
    """On the CPU. With `parts`, the other components but the scheduler are None.

    `dtype` may be by component, with a `default`.
    """
    settings = model.settings
    listed = [name for name, value in model.checkpoint.config.items() if isinstance(value, list) and value[0]]
    others = [name for name in listed if parts is not None and name not in (*parts, "scheduler")]
    # diffusers applies a LoRA only to a pipeline that has all the networks that it could change.
    loras = settings.diffusion.loras if parts != PARTS["vae"] else ()
    without = [name for name in others if not (loras and name in PARTS["encoder"] + PARTS["diffusion"])]
    without += ["safety_checker"] * ("safety_checker" in listed and not settings.vae.safety_checker)
    options = dict[str, Any](dict.fromkeys(without), variant=settings.diffusion.variant, use_safetensors=True)
    if "safety_checker" in without and "requires_safety_checker" in model.checkpoint.config:
        options["requires_safety_checker"] = False
    folder = download(model, without)
    if not torch.cuda.is_available():
        check_memory(sum(_least_bytes(folder / name) for name in listed if name not in without))
    try:
        pipeline = DiffusionPipeline.from_pretrained(folder, torch_dtype=dtype, trust_remote_code=False, **options)
    except (OSError, ValueError, AttributeError) as error:
        raise LoadError(f"diffusers cannot load the pipeline: {error}") from error
    pipeline.set_progress_bar_config(disable=True)
    if loras:
        _fuse_loras(pipeline, model)
    pipeline.register_modules(**dict.fromkeys(others))
    if settings.vae.tiling and (parts is None or "vae" in parts):
        pipeline.vae.enable_tiling()
    return pipeline


def _least_bytes(part: Path) -> int:
    """Its weights in 16 bits. A folder may hold several variants of them, under the same names."""
    sizes = dict[str, int]()
    for path in part.glob("*.safetensors"):
        with suppress(SafetensorError), safe_open(path, "pt") as file:
            sizes |= {name: 2 * math.prod(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    return sum(sizes.values())


def networks(pipeline: Any) -> dict[str, nn.Module]:
    return {name: part for name, part in pipeline.components.items() if isinstance(part, nn.Module)}


def control_tokens(pipeline: Any) -> re.Pattern[str]:
    """Matches inside each token of the pipeline's tokenizers that marks a start, an end, a turn or padding."""
    added = {token for part in pipeline.components.values() for token in getattr(part, "added_tokens_encoder", ())}
    endings = [re.escape(token[1:]) for token in added if re.fullmatch(r"<\|.+\|>|</?(s|pad|unk|extra_id_\d+)>", token)]
    return re.compile(f"(?<=<)(?={'|'.join(endings) or '(?!)'})", re.IGNORECASE)


def as_text(prompt: str | None, control: re.Pattern[str]) -> str | None:
    """A pipeline tokenises its prompt itself, so a space keeps what spells a control token from becoming one."""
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
