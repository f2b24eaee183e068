"""The pipeline that does a task with a checkpoint's networks."""

import inspect
from contextlib import suppress
from typing import Any

import diffusers

from triptych.imagegen.types import Task

# For each task: where diffusers finds a pipeline for it, what that must take, and what only another task's takes.
_TASKS: dict[Task, tuple[Any, str, set[str]]] = {
    "generate": (diffusers.AutoPipelineForText2Image, "height", {"strength", "mask_image"}),
    "edit": (diffusers.AutoPipelineForImage2Image, "image", {"mask_image"}),
    "inpaint": (diffusers.AutoPipelineForInpainting, "mask_image", set()),
}


def for_task(own: Any, task: Task) -> Any:
    """The checkpoint's own pipeline if that can do it, or else diffusers' relative of it. None if there is neither."""
    (auto, needed, others), name, relative = _TASKS[task], type(own).__name__, None
    takes = inspect.signature(own.__call__).parameters.keys()
    # Their signatures do not show that these need an image.
    if task == "generate" and ("Edit" in name or "Control" in name):
        return None
    if needed in takes and not takes & others:
        return own
    with suppress(ValueError):
        relative = auto.from_pipe(own)
    # Not every inpainting pipeline is in diffusers' table.
    if (
        not relative
        and task == "inpaint"
        and (kind := getattr(diffusers, name.replace("Pipeline", "InpaintPipeline"), None))
    ):
        wanted = inspect.signature(kind).parameters
        relative = kind(**{key: value for key, value in {**own.config, **own.components}.items() if key in wanted})
    if relative:
        relative.set_progress_bar_config(disable=True)
    return relative
