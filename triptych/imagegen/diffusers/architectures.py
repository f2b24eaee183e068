"""Which pipelines are taken apart into stages."""

from typing import Literal, get_args

from triptych.runtime.checkpoints.config import read_config_file
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import ModelSettings

Kind = Literal["StableDiffusion", "StableDiffusionXL", "Flux"]
TASK_SUFFIXES = {"generate": "Pipeline", "edit": "Img2ImgPipeline", "inpaint": "InpaintPipeline"}


def kind_of(checkpoint: Checkpoint) -> Kind | None:
    """None for any other pipeline, for SDXL's refiner, and for one with another sort of VAE."""
    index = checkpoint.config
    if index.get("requires_aesthetics_score") or index.get("vae") != ["diffusers", "AutoencoderKL"]:
        return None
    name = index.get("_class_name")
    return next((kind for kind in get_args(Kind) if any(name == kind + end for end in TASK_SUFFIXES.values())), None)


def runs_in_stages(checkpoint: Checkpoint, settings: ModelSettings) -> bool:
    """With offload, a pipeline's parts take turns on one GPU, so they stay together."""
    return kind_of(checkpoint) is not None and settings.diffusion.cpu_offload == "none"


def vae_scale(checkpoint: Checkpoint) -> int:
    """The pixels along a side of one latent."""
    return int(2 ** (len(read_config_file(checkpoint.file("vae/config.json"))["block_out_channels"]) - 1))


def only_inpaints(checkpoint: Checkpoint) -> bool:
    """Its UNet reads a mask and the masked picture, beside the latents."""
    if kind_of(checkpoint) in (None, "Flux"):
        return False
    unet, vae = (read_config_file(checkpoint.file(f"{part}/config.json")) for part in ("unet", "vae"))
    return bool(unet["in_channels"] > vae.get("latent_channels", 4))
