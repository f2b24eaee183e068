"""A pipeline's VAE, with its watermark and its safety checker."""

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from triptych.imagegen.diffusers.architectures import only_inpaints
from triptych.imagegen.diffusers.loading import PARTS, load_pipeline
from triptych.imagegen.types import Sources, Tensors
from triptych.models.model import Model
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import to_embeddings


class PipelineCodec:
    def __init__(self, model: Model, device: Device) -> None:
        self._pipeline = load_pipeline(model, device.dtype, PARTS["vae"]).to(device.torch)
        self._vae, self._device = self._pipeline.vae, device
        self._reads_masked = only_inpaints(model.checkpoint)
        config = self._vae.config
        # Such a VAE overflows in float16.
        if config.force_upcast and device.dtype == torch.float16:
            self._vae.to(torch.float32)

        def by_channel(values: list[float] | float) -> Tensor:
            return torch.tensor(values, dtype=self._vae.dtype, device=device.torch).view(1, -1, 1, 1)

        # The denoiser's latents are the VAE's, less `_shift`, times `_scale`.
        self._shift = by_channel(config.latents_mean or config.shift_factor or 0.0)
        self._scale = config.scaling_factor / by_channel(config.latents_std or 1.0)

    def encode(self, sources: Sources) -> Tensors:
        """Means and deviations, [2, channels, height, width], from which the diffusion stage draws by its seed."""
        pixels = torch.tensor(sources.pictures[0], device=self._device.torch).permute(2, 0, 1)[None] / 255 * 2 - 1
        tensors = {"picture": self._moments(pixels)}
        if sources.mask is not None:
            mask = torch.tensor(sources.mask >= 128, device=self._device.torch)[None, None]
            tensors["mask"] = F.interpolate(mask.float(), tensors["picture"].shape[2:])
            if self._reads_masked:
                tensors["masked"] = self._moments(pixels * ~mask)
        return {name: to_embeddings(tensor) for name, tensor in tensors.items()}

    def decode(self, latents: Tensor) -> Image | None:
        pipeline = self._pipeline
        image = self._vae.decode(latents.to(self._vae.dtype) / self._scale + self._shift).sample
        if getattr(pipeline, "safety_checker", None):
            image, (rejected,) = pipeline.run_safety_checker(image, self._device.torch, self._device.dtype)
            if rejected:
                return None
        if getattr(pipeline, "watermark", None):
            image = pipeline.watermark.apply_watermark(image)
        return pipeline.image_processor.postprocess(image)[0]

    def _moments(self, pixels: Tensor) -> Tensor:
        spread = self._vae.encode(pixels.to(self._vae.dtype)).latent_dist
        return torch.cat((spread.mean - self._shift, spread.std)) * self._scale
