"""A step of Flux. Its guidance is an input of the network, so an image is one row of the batch."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from torch import Tensor

from triptych.imagegen.diffusers.denoiser import PipelineDenoiser, Run
from triptych.imagegen.types import ImageParams

# A token is a square of latents with this side.
_PATCH = 2


class FluxDenoiser(PipelineDenoiser):
    @property
    def channels(self) -> int:
        return int(self.pipeline.transformer.config.in_channels) // _PATCH**2

    def schedule(self, scheduler: Any, steps: int, shape: tuple[int, ...]) -> None:
        bounds = (
            scheduler.config[key] for key in ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
        )
        shift = calculate_shift(shape[2] * shape[3] // _PATCH**2, *bounds)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift, device=self.device.torch)
        scheduler.set_begin_index(0)

    def skipped(self, steps: int, strength: float) -> int:
        return int(steps - steps * strength)

    def noised(self, scheduler: Any, picture: Tensor, noise: Tensor, timestep: Tensor) -> Tensor:
        return scheduler.scale_noise(picture, timestep, noise)

    def inputs(self, params: ImageParams, conditions: dict[str, Tensor]) -> dict[str, Tensor]:
        return conditions

    def advance(self, runs: list[Run]) -> None:
        network, device = self.pipeline.transformer, self.device.torch
        patches = F.pixel_unshuffle(torch.cat([run.latents for run in runs]), _PATCH)
        text, pooled = (torch.cat([run.inputs[name] for run in runs]) for name in ("text", "pooled"))
        times = torch.stack([run.timesteps[run.done] for run in runs])
        guidance = torch.tensor([run.guidance for run in runs], dtype=torch.float32, device=device)
        places = torch.cartesian_prod(*(torch.arange(count, device=device) for count in (1, *patches.shape[2:])))
        tokens = network(
            hidden_states=patches.flatten(2).mT,
            timestep=times.to(patches.dtype) / 1000,
            guidance=guidance if network.config.guidance_embeds else None,
            pooled_projections=pooled,
            encoder_hidden_states=text,
            txt_ids=text.new_zeros(text.shape[1], 3),
            img_ids=places.to(text.dtype),
        ).sample
        velocities = F.pixel_shuffle(tokens.mT.reshape(patches.shape), _PATCH)
        for run, time, velocity in zip(runs, times, velocities.split(1), strict=True):
            run.guess = run.latents - time / 1000 * velocity
            run.latents = run.scheduler.step(velocity, time, run.latents, return_dict=False)[0]
