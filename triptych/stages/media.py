"""The media stage, on CPUs: files become pieces, and messages become token ids. Its methods are safe in threads."""

from dataclasses import replace

import numpy as np

from triptych.answers.form import Forms
from triptych.errors import context_exceeded
from triptych.families import open_family
from triptych.families.base import VisionFamily
from triptych.media.images import decode_image, open_image
from triptych.model import Model
from triptych.settings import Limits
from triptych.types import Blob, Medium, Message, Options, Prompt


class Media:
    def __init__(self, model: Model, limits: Limits) -> None:
        self._family, self._limits = open_family(model), limits
        self._family.load_preprocessing()
        self._forms = Forms(self._family.template, self._family.vocabulary)

    def check(self, blob: Blob) -> None:
        """Refuses what the file's header gives away, without decoding it."""
        open_image(blob.data, self._limits.max_pixels)

    def prepare(self, blob: Blob) -> tuple[Medium, list[np.ndarray]]:
        assert isinstance(self._family, VisionFamily)
        medium, pieces = self._family.prepare(blob.key, decode_image(blob.data, self._limits.max_pixels), blob.detail)
        return replace(medium, adapter=blob.adapter), pieces

    def prompt(self, messages: list[Message], options: Options) -> Prompt:
        """Refuses a prompt that is too long, or a schema that cannot be kept, before any image is encoded for it."""
        self._forms.check(messages, options)
        prompt = self._family.prompt(messages, options)
        if (needed := len(prompt.token_ids) + (options.max_tokens or 1)) > self._family.context:
            raise context_exceeded(str(needed), self._family.context)
        return replace(prompt, form=self._forms.form(prompt.token_ids, options))
