"""The media stage, on CPUs: files become pieces, and messages become token ids. Its methods are safe in threads."""

import numpy as np

from triptych.errors import context_exceeded
from triptych.families import open_family
from triptych.families.base import VisionFamily
from triptych.media.images import decode_image, open_image
from triptych.model import Model
from triptych.settings import Limits
from triptych.types import Blob, Medium, Message, Prompt


class Media:
    def __init__(self, model: Model, limits: Limits) -> None:
        self._family, self._limits = open_family(model), limits
        self._family.load_preprocessing()

    def check(self, blob: Blob) -> None:
        """Refuses what the file's header gives away, without decoding it."""
        open_image(blob.data, self._limits.max_pixels)

    def prepare(self, blob: Blob) -> tuple[Medium, list[np.ndarray]]:
        assert isinstance(self._family, VisionFamily)
        return self._family.prepare(blob.key, decode_image(blob.data, self._limits.max_pixels), blob.detail)

    def prompt(self, messages: list[Message], max_tokens: int | None) -> Prompt:
        """Refuses a prompt that is too long here, before any image is encoded for it."""
        prompt = self._family.prompt(messages)
        if (needed := len(prompt.token_ids) + (max_tokens or 1)) > self._family.context:
            raise context_exceeded(str(needed), self._family.context)
        return prompt
