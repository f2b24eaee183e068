"""A pipeline's part of the media stage: the size of an image, and the pictures that an edit starts from."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from triptych.errors import BadRequest, invalid
from triptych.imagegen.checks import check_shape, refuse_given
from triptych.imagegen.diffusers.architectures import kind_of, only_inpaints, runs_in_stages, vae_scale
from triptych.imagegen.types import ImageParams, Size, Sources, Task
from triptych.media.images import decode_image, decode_with_alpha
from triptych.models.model import Model
from triptych.runtime.checkpoints.config import read_config_file
from triptych.settings import Limits
from triptych.types import ImageUrl

# An edit without a size keeps its picture's, up to what these models are trained for.
_MOST_AUTO_PIXELS = 1024 * 1024


class ImagePreprocessor:
    """Sides are multiples of `multiple`. A pipeline of another kind checks more for itself, and has no `usual` size."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self._limits, self.multiple, self.usual, self.only_inpaints = limits, 8, None, only_inpaints(model.checkpoint)
        kind = kind_of(model.checkpoint)
        self._kind = kind if runs_in_stages(model.checkpoint, model.settings) else None
        if kind:
            scale = vae_scale(model.checkpoint)
            side = 128 if kind == "Flux" else read_config_file(model.checkpoint.file("unet/config.json"))["sample_size"]
            height, width = (np.broadcast_to(side, 2) * scale).tolist()
            self.multiple, self.usual = max(8, scale * (2 if kind == "Flux" else 1)), (width, height)

    def fit(self, params: ImageParams, images: list[ImageUrl], mask: ImageUrl | None) -> tuple[ImageParams, Sources]:
        """Only one picture is held at its full size at a time."""
        task: Task = "inpaint" if mask else "edit" if images else "generate"
        self._check(params, task, len(images))
        most, size = self._limits.max_output_pixels, params.size
        pictures, area = list[np.ndarray](), None
        for image in images:
            picture = self._decode(decode_image, image)
            size = size or _shrunk(picture.size, min(most, _MOST_AUTO_PIXELS), self.multiple)
            wanted = size if self._kind else _shrunk(picture.size, most, 1)
            check_shape(wanted, image.param)
            if mask and not pictures:
                area = np.asarray(self._area(mask, picture.size).resize(wanted, Image.Resampling.LANCZOS))
            pictures.append(np.asarray(picture.resize(wanted, Image.Resampling.LANCZOS)))
        size = size or (self.usual and _shrunk(self.usual, most, self.multiple))
        return replace(params, task=task, size=size, auto_size=not params.size), Sources(tuple(pictures), area)

    def _check(self, params: ImageParams, task: Task, images: int) -> None:
        if params.size and any(side % self.multiple for side in params.size):
            raise bad_sides(self.multiple)
        if self._kind and images > 1:
            raise BadRequest("this model edits one image at a time.", "too_many_images").at("image")
        if images > (most := self._limits.max_images):
            raise BadRequest(f"{images} images are over the limit of {most}.", "too_many_images").at("image")
        if self.only_inpaints and task != "inpaint":
            raise invalid("mask", "this model only inpaints, so it needs an image and a mask, at /v1/images/edits")
        if self._kind == "Flux":
            refuse_given(params, "negative_prompt")

    def _area(self, mask: ImageUrl, size: Size) -> Image.Image:
        """What is transparent, as OpenAI has it. In a mask with no such pixel, what is white, as diffusers has it."""
        image = self._decode(decode_with_alpha, mask)
        if image.size != size:
            raise invalid("mask", "it is {} x {}, but the image is {} x {}".format(*image.size, *size))
        pixels = np.asarray(image)
        if not (area := pixels[..., 3] < 128).any():
            grey = np.asarray(image.convert("L"))
            if ((grey > 32) & (grey < 224)).mean() > 0.5 or not (area := grey >= 128).any():
                raise invalid("mask", "it marks nothing. Make the area to change transparent, or white on black")
        return Image.fromarray(area).convert("L")

    def _decode(self, decode: Any, image: ImageUrl) -> Image.Image:
        try:
            return decode(image.url, self._limits.max_pixels)
        except BadRequest as error:
            raise error.at(image.param) from None


def bad_sides(multiple: int) -> BadRequest:
    return invalid("size", f"this model's width and height must be multiples of {multiple}")


def _shrunk(size: Size, most_pixels: int, multiple: int) -> Size:
    scale = min((most_pixels / (size[0] * size[1])) ** 0.5, 1)
    width, height = (max(int(side * scale) // multiple, 1) * multiple for side in size)
    return width, height
