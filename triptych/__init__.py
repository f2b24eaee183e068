"""The core: media, model families, engines, stages and tasks. It imports no Ray.

The names here are what a pipeline is written with. Every process imports them, so they import no other library.
"""

from triptych.errors import BadRequest
from triptych.pipelines.file import File
from triptych.pipelines.models import Models

__all__ = ["BadRequest", "File", "Models"]
