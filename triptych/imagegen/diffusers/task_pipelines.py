"""Finds the diffusers pipeline that does a task with a checkpoint's components."""

import inspect
from contextlib import suppress
from typing import Any

import diffusers

from triptych.imagegen.types import PipelineTask

# For each task: diffusers' auto class, an argument that its pipelines take, and those that only other tasks' take.
_TASKS: dict[PipelineTask, tuple[Any, str, set[str]]] = {
    "generate": (diffusers.AutoPipelineForText2Image, "height", {"strength", "mask_image"}),
    "edit": (diffusers.AutoPipelineForImage2Image, "image", {"mask_image"}),
    "inpaint": (diffusers.AutoPipelineForInpainting, "mask_image", set()),
}


def pipeline_for_task(pipeline: Any, task: PipelineTask) -> Any:
    """Returns `pipeline` if it can do the task, or else a pipeline that shares its components, or else None."""
    auto_class, required, excluded = _TASKS[task]
    name = type(pipeline).__name__
    arguments = inspect.signature(pipeline.__call__).parameters.keys()
    # These need an image, although their signatures do not show it.
    if task == "generate" and ("Edit" in name or "Control" in name):
        return None
    if required in arguments and not arguments & excluded:
        return pipeline
    derived = None
    with suppress(ValueError):
        derived = auto_class.from_pipe(pipeline)
    if not derived and task == "inpaint":
        # Not every inpainting pipeline is in the auto class's table.
        inpaint_class = getattr(diffusers, name.replace("Pipeline", "InpaintPipeline"), None)
        if inpaint_class:
            accepted = inspect.signature(inpaint_class).parameters
            available = {**pipeline.config, **pipeline.components}
            derived = inpaint_class(**{key: value for key, value in available.items() if key in accepted})
    if derived:
        derived.set_progress_bar_config(disable=True)
    return derived
