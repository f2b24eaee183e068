"""A denoising step of Flux. Its guidance scale is an input of the network, so an image is one row of the batch."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from torch import Tensor

from triptych.imagegen.diffusers.denoiser import PipelineDenoiser, PipelineState
from triptych.imagegen.types import ImageParams

# A token is a square of latents with this side.
_PATCH_SIZE = 2


class FluxDenoiser(PipelineDenoiser):
    @property
    def latent_channels(self) -> int:
        return int(self.pipeline.transformer.config.in_channels) // _PATCH_SIZE**2

    def set_timesteps(self, scheduler: Any, steps: int, shape: tuple[int, ...]) -> None:
        image_seq_len = shape[2] * shape[3] // _PATCH_SIZE**2
        keys = ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
        mu = calculate_shift(image_seq_len, *(scheduler.config[key] for key in keys))
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu, device=self.device.torch)
        scheduler.set_begin_index(0)

    def skipped_steps(self, steps: int, strength: float) -> int:
        return int(steps - steps * strength)

    def add_noise(self, scheduler: Any, image_latents: Tensor, noise: Tensor, timestep: Tensor) -> Tensor:
        return scheduler.scale_noise(image_latents, timestep, noise)

    def prepare_inputs(self, params: ImageParams, conditions: dict[str, Tensor]) -> dict[str, Tensor]:
        return conditions

    def denoise_step(self, states: list[PipelineState]) -> None:
        transformer = self.pipeline.transformer
        device = self.device.torch
        patches = F.pixel_unshuffle(torch.cat([state.latents for state in states]), _PATCH_SIZE)
        prompt_embeds = torch.cat([state.inputs["prompt_embeds"] for state in states])
        timesteps = torch.stack([state.timesteps[state.step_index] for state in states])
        guidance = torch.tensor([state.guidance_scale for state in states], dtype=torch.float32, device=device)
        # Each patch's position is (0, row, column).
        img_ids = torch.cartesian_prod(*(torch.arange(count, device=device) for count in (1, *patches.shape[2:])))
        tokens = transformer(
            hidden_states=patches.flatten(2).mT,
            timestep=timesteps.to(patches.dtype) / 1000,
            guidance=guidance if transformer.config.guidance_embeds else None,
            pooled_projections=torch.cat([state.inputs["pooled_embeds"] for state in states]),
            encoder_hidden_states=prompt_embeds,
            txt_ids=prompt_embeds.new_zeros(prompt_embeds.shape[1], 3),
            img_ids=img_ids.to(prompt_embeds.dtype),
        ).sample
        velocities = F.pixel_shuffle(tokens.mT.reshape(patches.shape), _PATCH_SIZE)
        for state, timestep, velocity in zip(states, timesteps, velocities.split(1), strict=True):
            state.predicted_latents = state.latents - timestep / 1000 * velocity
            state.latents = state.scheduler.step(velocity, timestep, state.latents, return_dict=False)[0]
