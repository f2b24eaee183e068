"""What the staged pipelines' denoisers share: each image has its own scheduler, generator and edit.

Numbers are drawn in diffusers' order, also those that go unused, so that a seed gives diffusers' image.
"""

import copy
import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import diffusers
import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from triptych.errors import invalid
from triptych.imagegen.denoiser import Trajectory
from triptych.imagegen.diffusers.architectures import TASK_SUFFIXES, kind_of, vae_scale
from triptych.imagegen.diffusers.loading import PARTS, load_pipeline
from triptych.imagegen.types import ImageParams, Tensors
from triptych.models.model import Model
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import to_tensor


@dataclass(eq=False)
class Run(Trajectory):
    """`inputs` are the network's, beside the latents and the time. `kept` is the mask, the picture and its noise."""

    scheduler: Any
    timesteps: Tensor
    generator: torch.Generator
    guidance: float
    inputs: dict[str, Tensor]
    kept: tuple[Tensor, Tensor, Tensor] | None


class PipelineDenoiser(ABC):
    # Whether the network also reads a mask and the masked picture.
    reads_masked = False

    def __init__(self, model: Model, device: Device) -> None:
        self.pipeline = load_pipeline(model, device.dtype, PARTS["diffusion"])
        self.pipeline.to(device.torch)
        self.device, self._kind = device, kind_of(model.checkpoint)
        self._scale = vae_scale(model.checkpoint)

    @property
    @abstractmethod
    def channels(self) -> int: ...

    @abstractmethod
    def schedule(self, scheduler: Any, steps: int, shape: tuple[int, ...]) -> None: ...

    @abstractmethod
    def skipped(self, steps: int, strength: float) -> int:
        """The steps that an edit leaves out."""

    @abstractmethod
    def noised(self, scheduler: Any, picture: Tensor, noise: Tensor, timestep: Tensor) -> Tensor: ...

    @abstractmethod
    def inputs(self, params: ImageParams, conditions: dict[str, Tensor]) -> dict[str, Tensor]: ...

    @abstractmethod
    def advance(self, runs: list[Run]) -> None:
        """Sets each one's `latents` and `guess`."""

    def begin(self, params: ImageParams, seed: int, conditions: Tensors, start: Tensors) -> Run:
        params, edit = self._settled(params), self._on_device(start)
        assert params.size and params.num_inference_steps and params.guidance_scale is not None
        shape = (1, self.channels, params.size[1] // self._scale, params.size[0] // self._scale)
        scheduler, timesteps = self._schedule(params.num_inference_steps, params.strength, shape)
        generator = torch.Generator().manual_seed(seed)

        def draw() -> Tensor:
            return randn_tensor(shape, generator, self.device.torch, self.device.dtype)

        def sample(moments: Tensor) -> Tensor:
            return moments[:1] + moments[1:] * draw()

        from_noise = params.task == "generate" or (params.task, params.strength) == ("inpaint", 1)
        picture = sample(edit["picture"]) if edit and not (self.reads_masked and from_noise) else None
        noise = draw()
        if from_noise or picture is None:
            latents = noise * getattr(scheduler, "init_noise_sigma", 1)
        else:
            latents = self.noised(scheduler, picture, noise, timesteps[:1])
        inputs, kept = self.inputs(params, self._on_device(conditions)), None
        if self.reads_masked:
            inputs["beside"] = torch.cat((edit["mask"], sample(edit["masked"])), dim=1)
        elif params.task == "inpaint" and picture is not None:
            kept, _ = (edit["mask"], picture, noise), draw()
        guidance = params.guidance_scale
        return Run(len(timesteps), latents, latents, 0, scheduler, timesteps, generator, guidance, inputs, kept)

    def step(self, images: list[Run]) -> None:
        self.advance(images)
        for run in images:
            if run.kept:
                mask, picture, noise = run.kept
                run.guess = (1 - mask) * picture + mask * run.guess
                if len(following := run.timesteps[run.done + 1 :]):
                    picture = self.noised(run.scheduler, picture, noise, following[:1])
                run.latents = (1 - mask) * picture + mask * run.latents

    def stats(self) -> dict[str, int]:
        return {}

    def _settled(self, params: ImageParams) -> ImageParams:
        """With the defaults of diffusers' pipeline for the task."""
        usual = inspect.signature(getattr(diffusers, f"{self._kind}{TASK_SUFFIXES[params.task]}").__call__).parameters
        names = [name for name in ("num_inference_steps", "guidance_scale", "strength") if name in usual]
        return replace(params, **{name: usual[name].default for name in names if getattr(params, name) is None})

    def _schedule(self, steps: int, strength: float | None, shape: tuple[int, ...]) -> tuple[Any, Tensor]:
        scheduler = copy.deepcopy(self.pipeline.scheduler)
        try:
            self.schedule(scheduler, steps, shape)
        except (ValueError, ZeroDivisionError, IndexError) as error:
            raise invalid("num_inference_steps", f"the model's scheduler cannot take {steps}: {error}") from error
        if strength is None:
            return scheduler, scheduler.timesteps
        if (skipped := self.skipped(steps, strength)) >= steps:
            raise invalid("strength", f"{strength:g} of {steps} steps leaves none; raise it, or num_inference_steps")
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(skipped * scheduler.params)
        return scheduler, scheduler.timesteps[skipped * scheduler.params :]

    def _on_device(self, tensors: Tensors) -> dict[str, Tensor]:
        return {name: to_tensor(each).to(self.device.torch, self.device.dtype) for name, each in tensors.items()}
