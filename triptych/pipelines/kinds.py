"""Which pipelines are taken apart into stages."""

from typing import Literal

from triptych.checkpoints.source import Checkpoint
from triptych.settings import ModelSettings

Kind = Literal["StableDiffusion", "StableDiffusionXL", "Flux"]
TASK_SUFFIXES = {"generate": "Pipeline", "edit": "Img2ImgPipeline", "inpaint": "InpaintPipeline"}

_STAGED: tuple[Kind, ...] = ("StableDiffusion", "StableDiffusionXL", "Flux")


def kind_of(checkpoint: Checkpoint) -> Kind | None:
    """None for any other pipeline, for SDXL's refiner, and for one with another sort of VAE."""
    index = checkpoint.config
    if index.get("requires_aesthetics_score") or index.get("vae") != ["diffusers", "AutoencoderKL"]:
        return None
    name = index.get("_class_name")
    return next((kind for kind in _STAGED if any(name == kind + end for end in TASK_SUFFIXES.values())), None)


def runs_in_stages(checkpoint: Checkpoint, settings: ModelSettings) -> bool:
    """With offload, a pipeline's parts take turns on one GPU, so they stay together."""
    return kind_of(checkpoint) is not None and settings.diffusion.cpu_offload == "none"
