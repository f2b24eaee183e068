"""Which diffusers pipelines we can split into stages, and what their configs say."""

from dataclasses import dataclass
from typing import Literal, get_args

from triptych.runtime.checkpoints.config import read_config_file
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import ModelSettings

# A pipeline's class is named after its architecture, with a suffix for its task.
Architecture = Literal["StableDiffusion", "StableDiffusionXL", "Flux"]
TASK_SUFFIXES = {"generate": "Pipeline", "edit": "Img2ImgPipeline", "inpaint": "InpaintPipeline"}


@dataclass(frozen=True)
class ReplaySpec:
    """All that `replay/` must know of a pipeline, which has a flow-matching scheduler, a transformer and a VAE."""

    # The transformer's arguments that describe a whole batch, and not each of its rows.
    shared_arguments: tuple[str, ...] = ()
    # The number of the text encoder's layers that are needed, if the pipeline reads nothing from the last ones.
    text_layers: int | None = None
    # The most tokens that the transformer has positions for, if the pipeline does not cut its prompt short.
    max_text_tokens: int | None = None
    # The length to which the pipeline pads every prompt, if it does.
    padded_text_tokens: int | None = None


REPLAYED = {
    "Flux2Pipeline": ReplaySpec(("img_ids", "txt_ids"), text_layers=31, padded_text_tokens=512),
    "Flux2KleinPipeline": ReplaySpec(("img_ids", "txt_ids"), text_layers=28, padded_text_tokens=512),
    "QwenImagePipeline": ReplaySpec(),
    "QwenImageEditPipeline": ReplaySpec(max_text_tokens=3584),
    "QwenImageEditPlusPipeline": ReplaySpec(max_text_tokens=3584),
    "ZImagePipeline": ReplaySpec(padded_text_tokens=512),
}


def replay_spec(checkpoint: Checkpoint) -> ReplaySpec | None:
    """Returns None for any other pipeline, and for one with another scheduler."""
    index = checkpoint.config
    if index.get("scheduler") != ["diffusers", "FlowMatchEulerDiscreteScheduler"]:
        return None
    return REPLAYED.get(str(index.get("_class_name")))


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
    can_be_split = bool(architecture_of(checkpoint) or replay_spec(checkpoint))
    return can_be_split and settings.diffusion.cpu_offload == "none"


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
