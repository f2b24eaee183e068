"""A pipeline's encoder stage: a prompt in, the denoiser's conditions out."""

import torch

from triptych.imagegen.diffusers.architectures import architecture_of
from triptych.imagegen.diffusers.loading import (
    STAGE_COMPONENTS,
    control_token_pattern,
    escape_control_tokens,
    load_pipeline,
)
from triptych.imagegen.types import ImageParams, Tensors
from triptych.models.model import Model
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import to_embeddings
from triptych.runtime.worker import DeviceThread


class TextEncoder:
    """Makes `prompt_embeds` and, for SDXL and Flux, `pooled_embeds`. A UNet's have two rows: negative, positive."""

    def __init__(self, model: Model, device: Device) -> None:
        self._pipeline = load_pipeline(model, device.dtype, STAGE_COMPONENTS["encoder"]).to(device.torch)
        self._architecture = architecture_of(model.checkpoint)
        self._control_tokens = control_token_pattern(self._pipeline)
        self._device = device
        self._worker = DeviceThread("encoder", device)

    async def encode(self, params: ImageParams) -> Tensors:
        return await self._worker.run_checked("encode", len(params.prompt), self._encode, params)

    def check_health(self) -> None:
        self._worker.health.check()

    def stats(self) -> dict[str, int]:
        return self._worker.stats()

    def _encode(self, params: ImageParams) -> Tensors:
        options = {"prompt": escape_control_tokens(params.prompt, self._control_tokens), "device": self._device.torch}
        if self._architecture == "Flux":
            tensors = self._pipeline.encode_prompt(**options)[:2]
        else:
            options |= {"negative_prompt": escape_control_tokens(params.negative_prompt, self._control_tokens)}
            outputs = self._pipeline.encode_prompt(**options, num_images_per_prompt=1, do_classifier_free_guidance=True)
            # diffusers returns each positive tensor, followed by its negative one.
            pairs = zip(outputs[::2], outputs[1::2], strict=True)
            tensors = [torch.cat((negative, positive)) for positive, negative in pairs]
        names = ("prompt_embeds", "pooled_embeds")
        return {name: to_embeddings(tensor) for name, tensor in zip(names, tensors, strict=False)}
