"""A finished picture as a file."""

import io

from PIL.Image import Image, Resampling

from triptych.errors import BadRequest
from triptych.imagegen.types import ImageParams


def save(image: Image, params: ImageParams) -> bytes:
    if params.output_size:
        image = image.resize(params.output_size, Resampling.LANCZOS)
    # A generated picture's PNG is a few percent smaller at the usual level, and takes several times as long.
    options = {"compress_level": 1} if params.format == "png" else {"quality": params.quality}
    image.save(file := io.BytesIO(), params.format, **options)
    return file.getvalue()


def blocked() -> BadRequest:
    return BadRequest(
        "The model's safety checker rejected the image. Try another prompt or seed.", "moderation_blocked"
    )
