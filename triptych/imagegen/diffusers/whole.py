"""Any diffusers pipeline, as one diffusion stage that draws an image at a time."""

import asyncio
import inspect
import logging
import threading
from collections.abc import AsyncGenerator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from PIL import Image

from triptych.errors import BadRequest, Unavailable, invalid, unsupported
from triptych.imagegen.diffusers.loading import PARTS, as_text, control_tokens, load_pipeline, networks
from triptych.imagegen.diffusers.preprocessor import bad_sides
from triptych.imagegen.diffusers.task_pipelines import for_task
from triptych.imagegen.files import blocked, save
from triptych.imagegen.types import GeneratedImage, ImageParams, Sources, Task
from triptych.models.model import Model
from triptych.runtime.devices.device import Device
from triptych.runtime.worker import DeviceThread
from triptych.timing import Timing

logger = logging.getLogger(__name__)

_PARAMS: dict[Task, str] = {"generate": "model", "edit": "image", "inpaint": "mask"}
_WORKING_BYTES = 4 * 2**30


class WholePipeline:
    def __init__(self, model: Model, device: Device) -> None:
        own = load_pipeline(model, _dtypes(model, device))
        offload = _offload(model, own, device)
        self._pipelines = {task: pipeline for task in _PARAMS if (pipeline := for_task(own, task))}
        self._control = control_tokens(own)
        # The tasks' pipelines share their networks, so the hooks of the one that runs take the place of the others'.
        self._offload = f"enable_{offload}_cpu_offload" if offload != "none" else None
        self._hooked = None
        if not self._offload:
            own.to(device.torch)
        for name, network in networks(own).items():
            network.register_forward_pre_hook(partial(self._between_steps, name in PARTS["diffusion"]))
        # It takes its turns itself, a network's call at a time.
        self._device, self._worker = device, DeviceThread("diffusion", replace(device, compute_lock=nullcontext))
        self._turn, self._cancelled, self._background = ExitStack(), threading.Event(), asyncio.Lock()
        self._counts = {"denoising_steps": 0, "images": 0}

    async def generate(self, params: ImageParams, sources: Sources) -> AsyncGenerator[GeneratedImage, None]:
        """Closing the generator stops the pipeline before its next step. A live image waits for one other at most."""
        params, options = self._options(params, sources)
        timing, cancelled = Timing(), threading.Event()
        try:
            for index in range(params.n):
                with timing.stage("diffusion"):
                    async with self._background if params.background else nullcontext():
                        image = await self._generate(params, params.seed + index, options, cancelled)
                file = await asyncio.to_thread(save, image, params)
                yield GeneratedImage(index, file, replace(params, size=image.size), None, dict(timing.seconds))
        finally:
            cancelled.set()

    def check_health(self) -> None:
        self._worker.health.check()

    def stats(self) -> dict[str, int]:
        return self._worker.stats() | self._counts

    def _options(self, params: ImageParams, sources: Sources) -> tuple[ImageParams, dict[str, Any]]:
        if not (pipeline := self._pipelines.get(params.task)):
            raise unsupported(_PARAMS[params.task], f"this model can only {' and '.join(self._pipelines)}")
        takes = inspect.signature(pipeline.__call__).parameters
        names = ("num_inference_steps", "guidance_scale", "strength", "negative_prompt")
        options = {name: value for name in names if (value := getattr(params, name)) not in (None, "")}
        for name in sorted(options.keys() - takes.keys()):
            raise unsupported(name)
        for name in ("prompt", *options.keys() & {"negative_prompt"}):
            options[name] = as_text(getattr(params, name), self._control)
        if "true_cfg_scale" in takes and takes["true_cfg_scale"].default > 1:
            # As in Qwen-Image, this is the scale that counts, and only beside a negative prompt.
            options |= {"true_cfg_scale": options.pop("guidance_scale", takes["true_cfg_scale"].default)}
            options.setdefault("negative_prompt", " ")
        elif "true_cfg_scale" in takes and "negative_prompt" in options:
            raise unsupported("negative_prompt")
        if params.size:
            multiple = _multiple(pipeline)
            width, height = (max(side // multiple, 1) * multiple for side in params.size)
            if (width, height) != params.size and not params.auto_size:
                raise bad_sides(multiple)
            params = replace(params, size=(width, height))
            # Without the last two, some would draw the nearest of their usual sizes.
            sizing = {"width": width, "height": height, "max_area": width * height, "use_resolution_binning": False}
            options |= {name: value for name, value in sizing.items() if name in takes}
        return params, options | _pictures(params, sources, paints_over="strength" in takes or "height" not in takes)

    async def _generate(
        self, params: ImageParams, seed: int, options: dict[str, Any], cancelled: threading.Event
    ) -> Image.Image:
        try:
            image = await self._worker.run(self._run, params, seed, options, cancelled)
        except Unavailable as error:
            raise await self._worker.diagnose("generate", error) from None
        repeat = partial(self._run, params, seed, options, threading.Event())
        self._worker.remember("generate", image.width * image.height, repeat)
        return image

    def _run(self, params: ImageParams, seed: int, options: dict[str, Any], cancelled: threading.Event) -> Image.Image:
        pipeline, self._cancelled = self._pipelines[params.task], cancelled
        if self._offload and self._hooked is not pipeline:
            getattr(pipeline, self._offload)(device=self._device.torch)
            self._hooked = pipeline
        dtypes = {network: next(network.parameters()).dtype for network in networks(pipeline).values()}
        try:
            with self._turn:
                output = pipeline(**options, generator=torch.Generator().manual_seed(seed))
        except BaseException as error:
            # SDXL widens its VAE for the time of a call.
            for network, dtype in dtypes.items():
                if next(network.parameters()).dtype != dtype:
                    network.to(dtype)
            pipeline.maybe_free_model_hooks()
            if isinstance(error, ValueError):
                logger.warning("The pipeline refused a request", exc_info=True)
                raise BadRequest(f"The model's pipeline refused the request: {error}", "invalid_value") from error
            raise
        if any(output.get("nsfw_content_detected") or output.get("nsfw_detected") or ()):
            raise blocked()
        image, self._counts["images"] = output.images[0], self._counts["images"] + 1
        if not params.auto_size and image.size != params.size:
            raise invalid("size", "this model cannot draw that size; the nearest is {}x{}".format(*image.size))
        return image

    def _between_steps(self, is_step: bool, *_: Any) -> None:
        self._turn.close()
        if self._cancelled.is_set():
            raise BadRequest("The request was cancelled.")
        self._turn.enter_context(self._device.compute_lock())
        self._counts["denoising_steps"] += is_step


def _dtypes(model: Model, device: Device) -> dict[str, torch.dtype]:
    stages: tuple[str, ...] = ("encoder", "vae")
    own = {stage: dtype for stage in stages if (dtype := model.settings.stage(stage).dtype) not in (None, "auto")}
    return {"default": device.dtype} | {part: getattr(torch, str(own[s])) for s in own for part in PARTS[s]}


def _offload(model: Model, pipeline: Any, device: Device) -> str:
    """`auto` keeps as much on the GPU as leaves room for activations. A CPU has nowhere to offload to."""
    if (offload := model.settings.diffusion.cpu_offload) != "auto" or not device.is_gpu:
        return offload if device.is_gpu else "none"
    sizes = [sum(each.nbytes for each in network.parameters()) for network in networks(pipeline).values()]
    room = device.memory - _WORKING_BYTES
    return "none" if sum(sizes) <= room else "model" if max(sizes) <= room else "sequential"


def _multiple(pipeline: Any) -> int:
    """Pipelines say in two ways what their sides must be multiples of."""
    for_pictures = getattr(getattr(getattr(pipeline, "image_processor", None), "config", None), "vae_scale_factor", 1)
    return int(max(for_pictures, getattr(pipeline, "vae_scale_factor", 1) * getattr(pipeline, "patch_size", 1)))


def _pictures(params: ImageParams, sources: Sources, paints_over: bool) -> dict[str, Any]:
    """A picture that is painted over takes the result's size. One that is only looked at keeps its own."""
    images = [Image.fromarray(pixels) for pixels in sources.pictures]
    named = {"image": images[0]} if images else {}
    if sources.mask is not None:
        named["mask_image"], paints_over = Image.fromarray(sources.mask), True
    if not (paints_over and params.size):
        return {"image": images} if len(images) > 1 else named
    if len(images) > 1:
        raise BadRequest("this model edits one image at a time.", "too_many_images").at("image")
    return {name: image.resize(params.size, Image.Resampling.LANCZOS) for name, image in named.items()}
