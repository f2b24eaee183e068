"""Which diffusers pipelines we can split into stages, and what their configs say."""

from typing import Literal, get_args

from triptych.runtime.checkpoints.config import read_config_file
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import ModelSettings

# A pipeline's class is named after its architecture, with a suffix for its task.
Architecture = Literal["StableDiffusion", "StableDiffusionXL", "Flux"]
TASK_SUFFIXES = {"generate": "Pipeline", "edit": "Img2ImgPipeline", "inpaint": "InpaintPipeline"}


def architecture_of(checkpoint: Checkpoint) -> Architecture | None:
    """Returns None for any other pipeline, for SDXL's refiner, and for a pipeline with another class of VAE."""
    index = checkpoint.config
    if index.get("requires_aesthetics_score") or index.get("vae") != ["diffusers", "AutoencoderKL"]:
        return None
    architecture: Architecture
    for architecture in get_args(Architecture):
        if index.get("_class_name") in [architecture + suffix for suffix in TASK_SUFFIXES.values()]:
            return architecture
    return None


def runs_in_stages(checkpoint: Checkpoint, settings: ModelSettings) -> bool:
    """With CPU offload, a pipeline's components share one GPU one after another, so they must stay together."""
    return architecture_of(checkpoint) is not None and settings.diffusion.cpu_offload == "none"


def vae_scale_factor(checkpoint: Checkpoint) -> int:
    """The number of pixels along a side of one latent."""
    config = read_config_file(checkpoint.file("vae/config.json"))
    return int(2 ** (len(config["block_out_channels"]) - 1))


def is_inpainting_checkpoint(checkpoint: Checkpoint) -> bool:
    """The UNet of such a checkpoint takes a mask and the masked image beside the latents, so it can only inpaint."""
    if architecture_of(checkpoint) in (None, "Flux"):
        return False
    unet = read_config_file(checkpoint.file("unet/config.json"))
    vae = read_config_file(checkpoint.file("vae/config.json"))
    return bool(unet["in_channels"] > vae.get("latent_channels", 4))
