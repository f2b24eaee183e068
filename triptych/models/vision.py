"""What a family with an encoder adds: how media become pieces, and where their rows go in a prompt."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from PIL.Image import Image
from torch import nn

from triptych.errors import BadRequest
from triptych.media.recording import Recording
from triptych.media.video import Video
from triptych.models.family import Family
from triptych.runtime.checkpoints import weights
from triptych.runtime.checkpoints.allocate import allocate
from triptych.runtime.devices.device import Device
from triptych.text.template import ChatTemplate
from triptych.types import ChatOptions, ClipOptions, Detail, MediaInfo, MediaSpan, Message, Prompt

Prepared = tuple[MediaInfo, list[np.ndarray]]

_MOST_VIDEO_TOKENS = 65_536


class VisionFamily(Family, ABC):
    """Media become pieces: arrays that the tower encodes independently, and so can batch across requests.

    Pixels are uint8. The methods that are not abstract, and yet not implemented, are for some families only.
    """

    @abstractmethod
    def prepare(self, key: str, image: Image, detail: Detail) -> Prepared: ...

    @abstractmethod
    def image_tokens(self, width: int, height: int, detail: Detail) -> int:
        """The `MediaInfo.tokens` that `prepare` gives an upright image of this size, found without its pixels.

        The prompt may add text around those tokens. A size that `prepare` refuses raises the same `BadRequest`.
        """

    @abstractmethod
    def build_encoder(self) -> nn.Module:
        """A module that maps a list of pieces to a list of [tokens, width] rows."""

    def prepare_video(self, key: str, video: Video, options: ClipOptions, detail: Detail) -> Prepared:
        raise NotImplementedError

    def prepare_audio(self, key: str, recording: Recording) -> Prepared:
        raise NotImplementedError

    def page_prompt(self, media_info: MediaInfo) -> Prompt:
        """For a family with a dialect, the prompt that has it parse a page."""
        raise NotImplementedError

    @property
    def markers(self) -> Sequence[str]:
        """What the chat template writes for a medium."""
        raise NotImplementedError

    @property
    def pad_ids(self) -> Sequence[int]:
        """The tokens that a medium's rows replace."""
        raise NotImplementedError

    def placeholder(self, media_info: MediaInfo) -> str:
        """What takes the place of a marker: a pad for each row, and any text between them."""
        raise NotImplementedError

    def count_rows(self, media_info: MediaInfo) -> int:
        """The rows that a medium's layout calls for."""
        raise NotImplementedError

    @property
    def row_width(self) -> int:
        return int(self.text_config.hidden_size)

    def video_tokens(self, options: ClipOptions) -> int:
        """A video's share of the context. It also bounds the memory for its pixels."""
        return min(self.context * 3 // 4, _MOST_VIDEO_TOKENS) // options.among

    @cached_property
    def template(self) -> ChatTemplate:
        from transformers import ProcessorMixin

        files, _ = ProcessorMixin.get_processor_dict(self.folder)
        source = files.get("chat_template") or self.tokenizer.chat_template
        return ChatTemplate(self.tokenizer, source, self.context, self.as_part)

    def as_part(self, media_info: MediaInfo) -> dict[str, str]:
        return {"type": media_info.kind}

    def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        media = media_of(messages)
        rendered = self.render(messages, options)
        text, *between = re.split("|".join(map(re.escape, self.markers)), rendered)
        if len(between) != len(media):
            raise BadRequest(
                "The model's chat template has no place for such media in that role.", "invalid_value", "messages"
            )
        text += "".join(self.placeholder(media_info) + after for media_info, after in zip(media, between, strict=True))
        token_ids = self.template.encode(text)
        indices = np.flatnonzero(np.isin(token_ids, self.pad_ids))
        each = np.split(indices, np.cumsum([media_info.tokens for media_info in media], dtype=int))
        return Prompt(token_ids, tuple(MediaSpan(m.key, rows) for m, rows in zip(media, each[:-1], strict=True)))

    def load_encoder(self, device: Device) -> nn.Module:
        tower = allocate(self.build_encoder, device)
        self._fill(weights.slots(tower, self.encoder_tensor), lambda name: not self.is_encoder_tensor(name))
        return tower

    def encoder_tensor(self, name: str) -> str:
        """The checkpoint's name for one of the tower's tensors."""
        return name


def media_of(messages: list[Message]) -> list[MediaInfo]:
    return [part for message in messages for part in message.parts if isinstance(part, MediaInfo)]
