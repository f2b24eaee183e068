"""A step of Stable Diffusion or SDXL. With guidance, an image is two rows of the batch."""

import inspect
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from triptych.imagegen.diffusers.denoiser import PipelineDenoiser, Run
from triptych.imagegen.types import ImageParams


class UnetDenoiser(PipelineDenoiser):
    @property
    def channels(self) -> int:
        return int(self.pipeline.unet.config.out_channels)

    @cached_property
    def reads_masked(self) -> bool:  # type: ignore[override]
        return bool(self.pipeline.unet.config.in_channels > self.channels)

    def schedule(self, scheduler: Any, steps: int, shape: tuple[int, ...]) -> None:
        scheduler.set_timesteps(steps, device=self.device.torch)

    def skipped(self, steps: int, strength: float) -> int:
        return steps - int(steps * strength)

    def noised(self, scheduler: Any, picture: Tensor, noise: Tensor, timestep: Tensor) -> Tensor:
        return scheduler.add_noise(picture, noise, timestep)

    def inputs(self, params: ImageParams, conditions: dict[str, Tensor]) -> dict[str, Tensor]:
        assert params.size and params.guidance_scale is not None
        # A consistency model reads the scale in place of a negative row.
        width = self.pipeline.unet.config.time_cond_proj_dim
        rows = 2 if params.guidance_scale > 1 and not width else 1
        inputs = {name: tensor[-rows:] for name, tensor in conditions.items()}
        if width:
            scale = torch.tensor([params.guidance_scale - 1])
            inputs["scale"] = self.pipeline.get_guidance_scale_embedding(scale, width).to(inputs["text"])
        if "pooled" in inputs:
            # The original's size, the corner of its crop, and the target's size.
            inputs["sizes"] = inputs["text"].new_tensor([(*params.size[::-1], 0, 0, *params.size[::-1])] * rows)
        return inputs

    def advance(self, runs: list[Run]) -> None:
        rows = [len(run.inputs["text"]) for run in runs]
        times = [run.timesteps[run.done] for run in runs]
        scaled = [run.scheduler.scale_model_input(run.latents, time) for run, time in zip(runs, times, strict=True)]

        def joined(name: str) -> Any:
            return torch.cat([run.inputs[name] for run in runs]) if name in runs[0].inputs else None

        samples = torch.cat(scaled)
        if self.reads_masked:
            samples = torch.cat((samples, joined("beside")), dim=1)
        image_of_row = [image for image, count in enumerate(rows) for _ in range(count)]
        outputs = self.pipeline.unet(
            samples[image_of_row],
            torch.stack([time.float() for time in times])[image_of_row],
            joined("text"),
            timestep_cond=joined("scale"),
            added_cond_kwargs={"text_embeds": joined("pooled"), "time_ids": joined("sizes")},
        ).sample
        for run, time, sample, output in zip(runs, times, scaled, outputs.split(rows), strict=True):
            guided = output[:1] + run.guidance * (output[1:] - output[:1]) if len(output) > 1 else output
            options = _step_options(run.scheduler, run.generator)
            run.guess = _guess(run.scheduler, sample, guided, time)
            run.latents = run.scheduler.step(guided, time, run.latents, **options, return_dict=False)[0]


def _step_options(scheduler: Any, generator: torch.Generator) -> dict[str, Any]:
    return {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}


def _guess(scheduler: Any, sample: Tensor, output: Tensor, time: Tensor) -> Tensor:
    """The clean latents that the network's output implies. Not every scheduler returns them."""
    kind = scheduler.config.get("prediction_type")
    if kind == "sample" or not hasattr(scheduler, "alphas_cumprod"):
        return output if kind == "sample" else sample
    signal = max(float(scheduler.alphas_cumprod[min(int(time), len(scheduler.alphas_cumprod) - 1)]), 1e-4)
    if kind == "v_prediction":
        return signal**0.5 * sample - (1 - signal) ** 0.5 * output
    return (sample - (1 - signal) ** 0.5 * output) / signal**0.5
