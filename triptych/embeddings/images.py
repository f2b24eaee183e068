"""Turns an image file into a dual encoder's input. It runs in the `media` stage."""

from transformers import AutoImageProcessor

from triptych.embeddings.network import read_config
from triptych.embeddings.types import EncoderInput
from triptych.errors import BadRequest, LoadError
from triptych.media.images import decode_image, upright_size
from triptych.models.model import Model
from triptych.settings import Limits

# CLIP scales the shorter side up before it crops, so a thin strip would take gigabytes.
_MAX_ASPECT_RATIO = 200


class ImagePreprocessor:
    def __init__(self, model: Model, limits: Limits) -> None:
        folder = model.checkpoint.folder()
        try:
            self._processor = AutoImageProcessor.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot read the image processor in {folder}: {error}") from error
        self._patch_size: int = read_config(model).vision_config.patch_size
        self._max_pixels = limits.max_pixels

    def preprocess(self, data: bytes) -> EncoderInput:
        size = upright_size(data, self._max_pixels)
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            message = f"one side of the image is over {_MAX_ASPECT_RATIO} times as long as the other."
            raise BadRequest(message, "invalid_image")
        image = decode_image(data, self._max_pixels)
        features = {name: values[0].numpy() for name, values in self._processor([image], return_tensors="pt").items()}
        # The pixels are [3, height, width], or for SigLIP 2 [patches, values].
        pixels = features["pixel_values"]
        if pixels.ndim == 2:
            return EncoderInput(features, len(pixels))
        _, height, width = pixels.shape
        return EncoderInput(features, (height // self._patch_size) * (width // self._patch_size))
