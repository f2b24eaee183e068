"""A finished picture as a file."""

import io

from PIL.Image import Image, Resampling

from triptych.drawing.types import Order
from triptych.errors import BadRequest


def save(image: Image, order: Order) -> bytes:
    if order.output_size:
        image = image.resize(order.output_size, Resampling.LANCZOS)
    # A generated picture's PNG is a few percent smaller at the usual level, and takes several times as long.
    options = {"compress_level": 1} if order.format == "png" else {"quality": order.quality}
    image.save(file := io.BytesIO(), order.format, **options)
    return file.getvalue()


def blocked() -> BadRequest:
    return BadRequest(
        "The model's safety checker rejected the image. Try another prompt or seed.", "moderation_blocked"
    )
