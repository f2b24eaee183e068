"""The processors of families that have an encoder: how media become pieces, and where they go in a prompt.

A piece is an array that the encoder takes independently of all others, such as a tile. So pieces can be batched across
requests. Pixels in a piece are uint8.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from PIL.Image import Image

from triptych.errors import BadRequest, invalid
from triptych.media.recording import Recording
from triptych.media.video import Video
from triptych.models.processor import Processor
from triptych.text.template import ChatTemplate
from triptych.types import ChatOptions, ClipOptions, MediaInfo, MediaSpan, Message, PixelBounds, Prompt, Sizing

Prepared = tuple[MediaInfo, list[np.ndarray]]

_MAX_VIDEO_TOKENS = 65_536
_MAX_ASPECT_RATIO = 200


class MultimodalProcessor(Processor, ABC):
    """It takes images. A family adds video, audio or pages by also inheriting from the `Supports...` classes."""

    unused_settings: tuple[str, ...] = ()

    @abstractmethod
    def prepare(self, key: str, image: Image, detail: Sizing) -> Prepared:
        """Resizes an image, and cuts it into pieces."""

    @abstractmethod
    def image_tokens(self, width: int, height: int, detail: Sizing) -> int:
        """The `MediaInfo.tokens` that `prepare` gives an upright image of this size, found without its pixels.

        The prompt may add text around those tokens. A size that `prepare` refuses raises the same `BadRequest`.
        """

    def resized_size(self, width: int, height: int, detail: Sizing) -> tuple[int, int] | None:
        """The width and height to which `prepare` resizes an upright image. With None, JPEGs decode at full size."""
        return None

    def configured_pixels(self, detail: Sizing) -> PixelBounds:
        """The bounds on an image's area that the request or the settings give. `max_pixels` there is a ceiling."""
        settings = self.model.settings
        if not isinstance(detail, PixelBounds):
            return PixelBounds(detail, settings.min_pixels, settings.max_pixels)
        max_pixels = min(filter(None, (detail.max_pixels, settings.max_pixels)), default=None)
        min_pixels = detail.min_pixels or settings.min_pixels
        if min_pixels and max_pixels and min_pixels > max_pixels:
            if detail.min_pixels:
                raise invalid("mm_processor_kwargs.min_pixels", f"this model's max_pixels is set to {max_pixels}")
            min_pixels = max_pixels
        return PixelBounds(detail.detail, min_pixels, max_pixels)

    @cached_property
    def template_source(self) -> Any:
        from transformers import ProcessorMixin

        files, _ = ProcessorMixin.get_processor_dict(self.folder)
        return self.model.settings.chat_template or files.get("chat_template") or self.tokenizer.chat_template

    @cached_property
    def template(self) -> ChatTemplate:
        """As in transformers, a processor lets its tokenizer add special tokens."""
        tool_source = None if self.model.settings.chat_template else self.tokenizer.chat_template
        return ChatTemplate(
            self.tokenizer,
            self.template_source,
            self.context,
            self.as_part,
            tool_source=tool_source,
            add_special_tokens=True,
            reserved=self.reserved_texts,
        )

    @property
    def reserved_texts(self) -> Sequence[str]:
        """What stands for media in a rendered prompt."""
        return ()

    def as_part(self, media_info: MediaInfo) -> dict[str, str]:
        """The content part that the chat template sees for an image or clip."""
        return {"type": media_info.kind}


class SupportsVideo(MultimodalProcessor):
    @abstractmethod
    def prepare_video(self, key: str, video: Video, options: ClipOptions, detail: Sizing) -> Prepared: ...

    def video_tokens(self, options: ClipOptions) -> int:
        """One video's share of the context. It also bounds the memory that the video's pixels take."""
        return min(self.context * 3 // 4, _MAX_VIDEO_TOKENS) // options.among


class SupportsAudio(MultimodalProcessor):
    @abstractmethod
    def prepare_audio(self, key: str, recording: Recording) -> Prepared: ...


class SupportsPages(MultimodalProcessor):
    @abstractmethod
    def page_prompt(self, media_info: MediaInfo) -> Prompt:
        """The prompt that has the model write a page in its `dialect`."""


class PlaceholderProcessor(MultimodalProcessor):
    """The chat template writes a marker for each image or clip, and the processor expands it into a placeholder."""

    @property
    @abstractmethod
    def markers(self) -> Sequence[str]: ...

    @property
    @abstractmethod
    def pad_ids(self) -> Sequence[int]:
        """The tokens that embeddings replace."""

    @abstractmethod
    def placeholder(self, media_info: MediaInfo) -> str:
        """The text in place of a marker: a pad token for each embedding, and any text between them."""

    def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        media = media_of(messages)
        rendered = self.render(messages, options)
        text, *after_markers = re.split("|".join(map(re.escape, self.markers)), rendered)
        if len(after_markers) != len(media):
            raise BadRequest(
                "The model's chat template has no place for such media in that role.", "invalid_value", "messages"
            )
        text += "".join(self.placeholder(info) + after for info, after in zip(media, after_markers, strict=True))
        token_ids = self.template.encode(text)
        indices_by_item = self.media_indices(token_ids, media)
        spans = (MediaSpan(info.key, indices) for info, indices in zip(media, indices_by_item, strict=True))
        return Prompt(token_ids, tuple(spans))

    def media_indices(self, token_ids: list[int], media: list[MediaInfo]) -> list[np.ndarray]:
        """For each image or clip, the places in the prompt that its embeddings take."""
        if not media:
            return []
        pad_indices = np.flatnonzero(np.isin(token_ids, self.pad_ids))
        return np.split(pad_indices, np.cumsum([info.tokens for info in media], dtype=int))[:-1]


def media_of(messages: list[Message]) -> list[MediaInfo]:
    return [part for message in messages for part in message.parts if isinstance(part, MediaInfo)]


def check_aspect_ratio(height: int, width: int) -> None:
    if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
        raise BadRequest(
            f"it is {width} x {height}, and this model's limit is one side {_MAX_ASPECT_RATIO} times the other.",
            "invalid_image",
        )
