"""Any diffusers pipeline, as one diffusion stage that draws an image at a time."""

import asyncio
import inspect
import threading
from collections.abc import AsyncGenerator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from diffusers import AutoPipelineForImage2Image, AutoPipelineForInpainting, AutoPipelineForText2Image
from PIL import Image

from triptych.devices.device import Device
from triptych.drawing.files import blocked, save
from triptych.drawing.orders import invalid, unsupported
from triptych.drawing.types import Order, Picture, Sources, Task
from triptych.errors import BadRequest
from triptych.model import Model
from triptych.pipelines.canvas import bad_sides
from triptych.pipelines.loading import PARTS, as_text, control_tokens, load_pipeline, networks
from triptych.stages.worker import Worker
from triptych.tasks.timing import Timing

# For each task: where diffusers finds a pipeline for it, what that must take, and the request's parameter for it.
_TASKS: dict[Task, tuple[Any, str, str]] = {
    "generate": (AutoPipelineForText2Image, "height", "model"),
    "edit": (AutoPipelineForImage2Image, "image", "image"),
    "inpaint": (AutoPipelineForInpainting, "mask_image", "mask"),
}


class WholePipeline:
    def __init__(self, model: Model, device: Device) -> None:
        own, offload = load_pipeline(model, device.dtype), model.settings.diffusion.cpu_offload
        self._pipelines = {task: pipeline for task in _TASKS if (pipeline := _for_task(own, task))}
        self._control = control_tokens(own)
        # The tasks' pipelines share their networks, so the hooks of the one that runs take the place of the others'.
        self._offload = f"enable_{offload}_cpu_offload" if offload != "none" and device.is_gpu else None
        self._hooked = None
        if not self._offload:
            own.to(device.torch)
        for name, network in networks(own).items():
            network.register_forward_pre_hook(partial(self._between_steps, name in PARTS["diffusion"]))
        # It takes its turns itself, a network's call at a time.
        self._device, self._worker = device, Worker("diffusion", replace(device, turn=nullcontext))
        self._turn, self._cancelled, self._background = ExitStack(), threading.Event(), asyncio.Lock()
        self._counts = {"denoising_steps": 0, "images": 0}

    async def draw(self, order: Order, sources: Sources, _embeddings: list[Any]) -> AsyncGenerator[Picture, None]:
        """Closing the generator stops the pipeline before its next step. A live image waits for one other at most."""
        order, options = self._options(order, sources)
        timing, cancelled = Timing(), threading.Event()
        try:
            for index in range(order.n):
                with timing.stage("diffusion"):
                    async with self._background if order.background else nullcontext():
                        image = await self._worker.run(self._run, order, order.seed + index, options, cancelled)
                file = await asyncio.to_thread(save, image, order)
                yield Picture(index, file, replace(order, size=image.size), None, dict(timing.seconds))
        finally:
            cancelled.set()

    def stats(self) -> dict[str, int]:
        return self._worker.stats() | self._counts

    def _options(self, order: Order, sources: Sources) -> tuple[Order, dict[str, Any]]:
        if not (pipeline := self._pipelines.get(order.task)):
            raise unsupported(_TASKS[order.task][2], f"this model can only {' and '.join(self._pipelines)}")
        takes = inspect.signature(pipeline.__call__).parameters
        names = ("num_inference_steps", "guidance_scale", "strength", "negative_prompt")
        options = {name: value for name in names if (value := getattr(order, name)) not in (None, "")}
        for name in sorted(options.keys() - takes.keys()):
            raise unsupported(name)
        if "negative_prompt" in options and "true_cfg_scale" in takes and takes["true_cfg_scale"].default <= 1:
            raise unsupported("negative_prompt")
        for name in ("prompt", *options.keys() & {"negative_prompt"}):
            options[name] = as_text(getattr(order, name), self._control)
        if order.size:
            processor = getattr(pipeline, "image_processor", None)
            multiple = getattr(getattr(processor, "config", None), "vae_scale_factor", 1)
            width, height = (max(side // multiple, 1) * multiple for side in order.size)
            if (width, height) != order.size and not order.auto_size:
                raise bad_sides(multiple)
            order = replace(order, size=(width, height))
            options |= {"width": width, "height": height} if "height" in takes else {}
            # Some would otherwise draw the nearest of their usual sizes.
            options |= {"use_resolution_binning": False} if "use_resolution_binning" in takes else {}
        return order, options | _pictures(order, sources, paints_over="strength" in takes or "height" not in takes)

    def _run(self, order: Order, seed: int, options: dict[str, Any], cancelled: threading.Event) -> Image.Image:
        pipeline, self._cancelled = self._pipelines[order.task], cancelled
        if self._offload and self._hooked is not pipeline:
            getattr(pipeline, self._offload)(device=self._device.torch)
            self._hooked = pipeline
        try:
            with self._turn:
                output = pipeline(**options, generator=torch.Generator().manual_seed(seed))
        except BaseException as error:
            pipeline.maybe_free_model_hooks()
            if isinstance(error, ValueError):
                raise BadRequest(f"The model's pipeline refused the request: {error}", "invalid_value") from error
            raise
        if any(output.get("nsfw_content_detected") or output.get("nsfw_detected") or ()):
            raise blocked()
        image, self._counts["images"] = output.images[0], self._counts["images"] + 1
        if not order.auto_size and image.size != order.size:
            raise invalid("size", "this model cannot draw that size; the nearest is {}x{}".format(*image.size))
        return image

    def _between_steps(self, is_step: bool, *_: Any) -> None:
        self._turn.close()
        if self._cancelled.is_set():
            raise BadRequest("The request was cancelled.")
        self._turn.enter_context(self._device.turn())
        self._counts["denoising_steps"] += is_step


def _for_task(own: Any, task: Task) -> Any:
    """The checkpoint's own pipeline if that can do it, or else diffusers' relative of it. None if there is neither."""
    auto, needed, _ = _TASKS[task]
    takes = inspect.signature(own.__call__).parameters.keys()
    other_task = {"generate": {"strength", "mask_image"}, "edit": {"mask_image"}, "inpaint": set()}[task]
    if needed in takes and not takes & other_task:
        return own
    with suppress(ValueError):
        pipeline = auto.from_pipe(own)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline
    return None


def _pictures(order: Order, sources: Sources, paints_over: bool) -> dict[str, Any]:
    """A picture that is painted over takes the result's size. One that is only looked at keeps its own."""
    images = [Image.fromarray(pixels) for pixels in sources.pictures]
    named = {"image": images[0]} if images else {}
    if sources.mask is not None:
        named["mask_image"], paints_over = Image.fromarray(sources.mask), True
    if not (paints_over and order.size):
        return {"image": images} if len(images) > 1 else named
    if len(images) > 1:
        raise BadRequest("this model edits one image at a time.", "too_many_images").at("image")
    return {name: image.resize(order.size, Image.Resampling.LANCZOS) for name, image in named.items()}
