"""A denoising step of Stable Diffusion or SDXL. With classifier-free guidance, an image is two rows of the batch."""

import inspect
from typing import Any

import torch
from torch import Tensor

from triptych.imagegen.diffusers.denoiser import PipelineDenoiser, PipelineState
from triptych.imagegen.types import ImageParams
from triptych.models.model import Model
from triptych.runtime.devices.device import Device


class UnetDenoiser(PipelineDenoiser):
    def __init__(self, model: Model, device: Device) -> None:
        super().__init__(model, device)
        self.takes_mask = self.pipeline.unet.config.in_channels > self.latent_channels

    @property
    def latent_channels(self) -> int:
        return int(self.pipeline.unet.config.out_channels)

    def set_timesteps(self, scheduler: Any, steps: int, shape: tuple[int, ...]) -> None:
        scheduler.set_timesteps(steps, device=self.device.torch)

    def skipped_steps(self, steps: int, strength: float) -> int:
        return steps - int(steps * strength)

    def add_noise(self, scheduler: Any, image_latents: Tensor, noise: Tensor, timestep: Tensor) -> Tensor:
        return scheduler.add_noise(image_latents, noise, timestep)

    def prepare_inputs(self, params: ImageParams, conditions: dict[str, Tensor]) -> dict[str, Tensor]:
        assert params.size and params.guidance_scale is not None
        # A latent consistency model takes an embedding of the guidance scale, in place of a negative row.
        guidance_dim = self.pipeline.unet.config.time_cond_proj_dim
        rows = 2 if params.guidance_scale > 1 and not guidance_dim else 1
        inputs = {name: tensor[-rows:] for name, tensor in conditions.items()}
        prompt_embeds = inputs["prompt_embeds"]
        if guidance_dim:
            scale = torch.tensor([params.guidance_scale - 1])
            inputs["timestep_cond"] = self.pipeline.get_guidance_scale_embedding(scale, guidance_dim).to(prompt_embeds)
        if "pooled_embeds" in inputs:
            # SDXL is conditioned on the original size, the corner of the crop, and the target size.
            width, height = params.size
            inputs["time_ids"] = prompt_embeds.new_tensor([(height, width, 0, 0, height, width)] * rows)
        return inputs

    def denoise_step(self, states: list[PipelineState]) -> None:
        def batched(name: str) -> Any:
            return torch.cat([state.inputs[name] for state in states]) if name in states[0].inputs else None

        rows = [len(state.inputs["prompt_embeds"]) for state in states]
        timesteps = [state.timesteps[state.step_index] for state in states]
        scaled = [
            state.scheduler.scale_model_input(state.latents, t) for state, t in zip(states, timesteps, strict=True)
        ]
        samples = torch.cat(scaled)
        if self.takes_mask:
            samples = torch.cat((samples, batched("mask_channels")), dim=1)
        image_of_row = [image for image, count in enumerate(rows) for _ in range(count)]
        outputs = self.pipeline.unet(
            samples[image_of_row],
            torch.stack([timestep.float() for timestep in timesteps])[image_of_row],
            batched("prompt_embeds"),
            timestep_cond=batched("timestep_cond"),
            added_cond_kwargs={"text_embeds": batched("pooled_embeds"), "time_ids": batched("time_ids")},
        ).sample
        for state, timestep, sample, output in zip(states, timesteps, scaled, outputs.split(rows), strict=True):
            if len(output) > 1:
                negative, positive = output.split(1)
                output = negative + state.guidance_scale * (positive - negative)
            options = _step_options(state.scheduler, state.generator)
            state.predicted_latents = _predict_original_sample(state.scheduler, sample, output, timestep)
            state.latents = state.scheduler.step(output, timestep, state.latents, **options, return_dict=False)[0]


def _step_options(scheduler: Any, generator: torch.Generator) -> dict[str, Any]:
    return {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}


def _predict_original_sample(scheduler: Any, sample: Tensor, output: Tensor, timestep: Tensor) -> Tensor:
    """The clean latents that the network's output implies. Not every scheduler returns them."""
    prediction_type = scheduler.config.get("prediction_type")
    if prediction_type == "sample":
        return output
    if not hasattr(scheduler, "alphas_cumprod"):
        return sample
    index = min(int(timestep), len(scheduler.alphas_cumprod) - 1)
    alpha = max(float(scheduler.alphas_cumprod[index]), 1e-4)
    if prediction_type == "v_prediction":
        return alpha**0.5 * sample - (1 - alpha) ** 0.5 * output
    return (sample - (1 - alpha) ** 0.5 * output) / alpha**0.5
