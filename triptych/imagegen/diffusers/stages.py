"""Loads one stage of a diffusers pipeline."""

from triptych.graph.kind import Stage
from triptych.imagegen.diffusers.architectures import architecture_of, runs_in_stages
from triptych.imagegen.diffusers.codec import PipelineCodec
from triptych.imagegen.diffusers.flux import FluxDenoiser
from triptych.imagegen.diffusers.text_encoder import TextEncoder
from triptych.imagegen.diffusers.unet import UnetDenoiser
from triptych.imagegen.diffusers.whole import WholePipeline
from triptych.imagegen.diffusion import Diffusion
from triptych.imagegen.vae import Vae
from triptych.models.model import Model
from triptych.runtime.devices.device import Device


def load_stage(model: Model, name: str, device: Device) -> Stage:
    if not runs_in_stages(model.checkpoint, model.settings):
        return WholePipeline(model, device)
    if name == "encoder":
        return TextEncoder(model, device)
    if name == "vae":
        return Vae(PipelineCodec(model, device), device)
    denoiser_class = FluxDenoiser if architecture_of(model.checkpoint) == "Flux" else UnetDenoiser
    return Diffusion(denoiser_class(model, device), device, model.settings.diffusion.max_running)
