"""Encodes a finished image as a file."""

import io

from PIL.Image import Image, Resampling

from triptych.errors import BadRequest
from triptych.imagegen.types import ImageParams


def to_file(image: Image, params: ImageParams) -> bytes:
    if params.output_size:
        image = image.resize(params.output_size, Resampling.LANCZOS)
    # At the default level, a generated image's PNG is a few percent smaller, and takes several times as long.
    options = {"compress_level": 1} if params.format == "png" else {"quality": params.quality}
    file = io.BytesIO()
    image.save(file, params.format, **options)
    return file.getvalue()


def moderation_error() -> BadRequest:
    return BadRequest(
        "The model's safety checker rejected the image. Try another prompt or seed.", "moderation_blocked"
    )
