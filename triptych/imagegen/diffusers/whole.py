"""Any diffusers pipeline, as one diffusion stage that generates one image at a time."""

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
from triptych.imagegen.diffusers.loading import (
    STAGE_COMPONENTS,
    control_token_pattern,
    escape_control_tokens,
    load_pipeline,
    networks,
)
from triptych.imagegen.diffusers.preprocessor import one_image_error, side_multiple_error
from triptych.imagegen.diffusers.task_pipelines import pipeline_for_task
from triptych.imagegen.files import moderation_error, to_file
from triptych.imagegen.types import GeneratedImage, ImageParams, PipelineTask, SourceImages
from triptych.models.model import Model
from triptych.runtime.devices.device import Device
from triptych.runtime.worker import DeviceThread
from triptych.timing import Timing

logger = logging.getLogger(__name__)

# The request parameter that is named when the model cannot do a task.
_PARAM_OF_TASK: dict[PipelineTask, str] = {"generate": "model", "edit": "image", "inpaint": "mask"}
# What `cpu_offload: auto` leaves free on the GPU.
_ACTIVATION_BYTES = 4 * 2**30


class WholePipeline:
    def __init__(self, model: Model, device: Device) -> None:
        loaded = load_pipeline(model, _dtypes(model, device))
        self._offload = _choose_offload(model, loaded, device)
        by_task = {task: pipeline_for_task(loaded, task) for task in _PARAM_OF_TASK}
        self._pipelines = {task: pipeline for task, pipeline in by_task.items() if pipeline}
        self._control_tokens = control_token_pattern(loaded)
        self._offloaded_pipeline = None
        if self._offload == "none":
            loaded.to(device.torch)
        for name, network in networks(loaded).items():
            network.register_forward_pre_hook(partial(self._before_forward, name in STAGE_COMPONENTS["diffusion"]))
        self._device = device
        # The worker would hold the compute lock for a whole image. `_before_forward` takes it for each forward pass.
        self._worker = DeviceThread("diffusion", replace(device, compute_lock=nullcontext))
        self._held_lock = ExitStack()
        self._cancelled = threading.Event()
        # Only one background image at a time gets into the worker's queue, so a live image waits for one at most.
        self._background_lock = asyncio.Lock()
        self._counts = {"denoising_steps": 0, "images": 0}

    async def generate(self, params: ImageParams, sources: SourceImages) -> AsyncGenerator[GeneratedImage, None]:
        """Closing the generator stops the pipeline before its next step."""
        params, options = self._options(params, sources)
        timing = Timing()
        cancelled = threading.Event()
        try:
            for index in range(params.n):
                with timing.stage("diffusion"):
                    async with self._background_lock if params.background else nullcontext():
                        image = await self._generate(params, params.seed + index, options, cancelled)
                file = await asyncio.to_thread(to_file, image, params)
                yield GeneratedImage(index, file, replace(params, size=image.size), None, dict(timing.seconds))
        finally:
            cancelled.set()

    def check_health(self) -> None:
        self._worker.health.check()

    def stats(self) -> dict[str, int]:
        return self._worker.stats() | self._counts

    def _options(self, params: ImageParams, sources: SourceImages) -> tuple[ImageParams, dict[str, Any]]:
        """Returns the parameters with their final size, and the keyword arguments for the pipeline's call."""
        pipeline = self._pipelines.get(params.task)
        if not pipeline:
            raise unsupported(_PARAM_OF_TASK[params.task], f"this model can only {' and '.join(self._pipelines)}")
        accepted = inspect.signature(pipeline.__call__).parameters
        given = {
            "prompt": escape_control_tokens(params.prompt, self._control_tokens),
            "negative_prompt": escape_control_tokens(params.negative_prompt, self._control_tokens) or None,
            "num_inference_steps": params.num_inference_steps,
            "guidance_scale": params.guidance_scale,
            "strength": params.strength,
        }
        options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        if refused := options.keys() - accepted.keys() - {"prompt"}:
            raise unsupported(min(refused))
        if "true_cfg_scale" in accepted and accepted["true_cfg_scale"].default > 1:
            # In Qwen-Image and its like, this is the scale that counts, and it works only with a negative prompt.
            options["true_cfg_scale"] = options.pop("guidance_scale", accepted["true_cfg_scale"].default)
            options.setdefault("negative_prompt", " ")
        elif "true_cfg_scale" in accepted and "negative_prompt" in options:
            raise unsupported("negative_prompt")
        if params.size:
            multiple = _side_multiple(pipeline)
            width, height = (max(side // multiple, 1) * multiple for side in params.size)
            if (width, height) != params.size and not params.auto_size:
                raise side_multiple_error(multiple)
            params = replace(params, size=(width, height))
            # Without the last two, some pipelines would generate the nearest of their trained sizes.
            sizing = {"width": width, "height": height, "max_area": width * height, "use_resolution_binning": False}
            options |= {name: value for name, value in sizing.items() if name in accepted}
        is_img2img = "strength" in accepted or "height" not in accepted
        return params, options | _image_arguments(params, sources, is_img2img)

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
        pipeline = self._pipelines[params.task]
        self._cancelled = cancelled
        self._enable_offload(pipeline)
        dtypes = {network: next(network.parameters()).dtype for network in networks(pipeline).values()}
        try:
            with self._held_lock:
                output = pipeline(**options, generator=torch.Generator().manual_seed(seed))
        except BaseException as error:
            # SDXL upcasts its VAE during a call, and a failure would leave it so.
            for network, dtype in dtypes.items():
                if next(network.parameters()).dtype != dtype:
                    network.to(dtype)
            pipeline.maybe_free_model_hooks()
            if isinstance(error, ValueError):
                logger.warning("The pipeline refused a request", exc_info=True)
                raise BadRequest(f"The model's pipeline refused the request: {error}", "invalid_value") from error
            raise
        if any(output.get("nsfw_content_detected") or output.get("nsfw_detected") or ()):
            raise moderation_error()
        image = output.images[0]
        self._counts["images"] += 1
        if not params.auto_size and image.size != params.size:
            raise invalid("size", "this model cannot draw that size; the nearest is {}x{}".format(*image.size))
        return image

    def _enable_offload(self, pipeline: Any) -> None:
        """The tasks' pipelines share their networks, so the offload hooks of one replace those of the others."""
        if pipeline is self._offloaded_pipeline:
            return
        if self._offload == "model":
            pipeline.enable_model_cpu_offload(device=self._device.torch)
        elif self._offload == "sequential":
            pipeline.enable_sequential_cpu_offload(device=self._device.torch)
        self._offloaded_pipeline = pipeline

    def _before_forward(self, is_denoiser: bool, *_: Any) -> None:
        """Lets other stages have the compute lock, and stops a cancelled request."""
        self._held_lock.close()
        if self._cancelled.is_set():
            raise BadRequest("The request was cancelled.")
        self._held_lock.enter_context(self._device.compute_lock())
        if is_denoiser:
            self._counts["denoising_steps"] += 1


def _dtypes(model: Model, device: Device) -> dict[str, torch.dtype]:
    """By component. The text encoders and the VAE may have dtypes of their own in the config."""
    dtypes = {"default": device.dtype}
    for stage in ("encoder", "vae"):
        name = model.settings.stage(stage).dtype
        if name and name != "auto":
            dtypes |= dict.fromkeys(STAGE_COMPONENTS[stage], getattr(torch, name))
    return dtypes


def _choose_offload(model: Model, pipeline: Any, device: Device) -> str:
    """`auto` keeps as much on the GPU as leaves memory for activations. A CPU has nowhere to offload to."""
    if not device.is_gpu:
        return "none"
    if model.settings.diffusion.cpu_offload != "auto":
        return model.settings.diffusion.cpu_offload
    sizes = [sum(each.nbytes for each in network.parameters()) for network in networks(pipeline).values()]
    capacity = device.memory - _ACTIVATION_BYTES
    if sum(sizes) <= capacity:
        return "none"
    return "model" if max(sizes) <= capacity else "sequential"


def _side_multiple(pipeline: Any) -> int:
    """Some pipelines state this in their image processor's config, and others in their own attributes."""
    config = getattr(getattr(pipeline, "image_processor", None), "config", None)
    of_processor = getattr(config, "vae_scale_factor", 1)
    of_pipeline = getattr(pipeline, "vae_scale_factor", 1) * getattr(pipeline, "patch_size", 1)
    return int(max(of_processor, of_pipeline))


def _image_arguments(params: ImageParams, sources: SourceImages, is_img2img: bool) -> dict[str, Any]:
    """An image that is repainted is resized to the output's size. A reference image keeps its own size."""
    images = [Image.fromarray(pixels) for pixels in sources.images]
    arguments = {"image": images[0]} if images else {}
    if sources.mask is not None:
        arguments["mask_image"] = Image.fromarray(sources.mask)
    is_repainted = is_img2img or sources.mask is not None
    if not (is_repainted and params.size):
        return {"image": images} if len(images) > 1 else arguments
    if len(images) > 1:
        raise one_image_error()
    return {name: image.resize(params.size, Image.Resampling.LANCZOS) for name, image in arguments.items()}
