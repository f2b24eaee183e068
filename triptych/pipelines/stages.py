"""A pipeline's stages, from its kind."""

from collections.abc import Callable
from typing import Any

from triptych.devices.device import Device
from triptych.model import Model
from triptych.pipelines.codec import PipelineCodec
from triptych.pipelines.flux import FluxDenoiser
from triptych.pipelines.kinds import kind_of, runs_in_stages
from triptych.pipelines.text import TextEncoder
from triptych.pipelines.unet import UnetDenoiser
from triptych.pipelines.whole import WholePipeline
from triptych.settings import StageName
from triptych.stages.diffusion import Diffusion
from triptych.stages.vae import Vae


def open_stages(
    model: Model, names: tuple[StageName, ...], claim: Callable[[StageName], Device]
) -> dict[StageName, Any]:
    return {name: _open(model, name, claim(name)) for name in names}


def _open(model: Model, name: StageName, device: Device) -> Any:
    if not runs_in_stages(model.checkpoint, model.settings):
        return WholePipeline(model, device)
    if name == "encoder":
        return TextEncoder(model, device)
    if name == "vae":
        return Vae(PipelineCodec(model, device), device)
    denoiser = FluxDenoiser if kind_of(model.checkpoint) == "Flux" else UnetDenoiser
    return Diffusion(denoiser(model, device), device, model.settings.diffusion.max_running)
