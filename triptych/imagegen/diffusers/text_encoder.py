"""A pipeline's encoder stage: a prompt in, the denoiser's conditions out."""

import torch

from triptych.imagegen.diffusers.architectures import kind_of
from triptych.imagegen.diffusers.loading import PARTS, as_text, control_tokens, load_pipeline
from triptych.imagegen.types import ImageParams, Tensors
from triptych.models.model import Model
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import to_embeddings
from triptych.runtime.worker import DeviceThread


class TextEncoder:
    """Its tensors are `text`, and but for Stable Diffusion `pooled`. With guidance, the negative row comes first."""

    def __init__(self, model: Model, device: Device) -> None:
        self._pipeline = load_pipeline(model, device.dtype, PARTS["encoder"]).to(device.torch)
        self._kind, self._control = kind_of(model.checkpoint), control_tokens(self._pipeline)
        self._device, self._worker = device, DeviceThread("encoder", device)

    async def encode(self, params: ImageParams) -> Tensors:
        return await self._worker.run_checked("encode", len(params.prompt), self._encode, params)

    def check_health(self) -> None:
        self._worker.health.check()

    def stats(self) -> dict[str, int]:
        return self._worker.stats()

    def _encode(self, params: ImageParams) -> Tensors:
        options = {"prompt": as_text(params.prompt, self._control), "device": self._device.torch}
        if self._kind == "Flux":
            tensors = self._pipeline.encode_prompt(**options)[:2]
        else:
            options |= {"negative_prompt": as_text(params.negative_prompt, self._control)}
            rows = self._pipeline.encode_prompt(**options, num_images_per_prompt=1, do_classifier_free_guidance=True)
            tensors = [torch.cat((negative, own)) for own, negative in zip(rows[::2], rows[1::2], strict=True)]
        return {name: to_embeddings(tensor) for name, tensor in zip(("text", "pooled"), tensors, strict=False)}
