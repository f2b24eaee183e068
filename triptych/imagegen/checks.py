"""Checks on an order that all image models share."""

from dataclasses import replace

from triptych.errors import invalid, unsupported
from triptych.imagegen.types import ImageParams, Size
from triptych.models.model import Model
from triptych.settings import Limits

FOR_REASONING = ("system_prompt", "bot_task", "reasoning", "revised_prompt")
# WebP holds no side much longer.
_LONGEST_SIDE, _LONGEST_RATIO = 16_000, 16


def admit(params: ImageParams, model: Model, limits: Limits) -> ImageParams:
    """Within the limits, and with the operator's defaults."""
    if params.size and params.size[0] * params.size[1] > limits.max_output_pixels:
        raise invalid("size", f"that is over the limit of {limits.max_output_pixels:,} pixels")
    if params.size:
        check_shape(params.size, "size")
    if (params.num_inference_steps or 0) > limits.max_steps:
        raise invalid("num_inference_steps", f"that is over the limit of {limits.max_steps}")
    defaults = model.settings.diffusion
    return replace(
        params,
        num_inference_steps=params.num_inference_steps or defaults.num_inference_steps,
        guidance_scale=defaults.guidance_scale if params.guidance_scale is None else params.guidance_scale,
    )


def check_shape(size: Size, param: str) -> None:
    if max(size) > min(_LONGEST_SIDE, _LONGEST_RATIO * min(size)):
        raise invalid(param, f"a side may be at most {_LONGEST_SIDE:,} pixels, and {_LONGEST_RATIO} times the other")


def refuse_given(params: ImageParams, *names: str) -> None:
    for param in names:
        if getattr(params, param):
            raise unsupported(param)
