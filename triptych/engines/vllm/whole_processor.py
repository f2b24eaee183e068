"""The processors of a model that vLLM runs whole. We write the prompt, and vLLM expands its image placeholders."""

import math
import re
import secrets
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from jinja2 import TemplateError
from PIL.Image import Image, Resampling
from transformers import AutoTokenizer, PreTrainedConfig

from triptych.engines.vllm.whole_family import read_vllm_config, refusal
from triptych.errors import LoadError, invalid
from triptych.models.multimodal import MultimodalProcessor, Prepared, media_of
from triptych.models.processor import Processor
from triptych.text.template import ChatTemplate
from triptych.types import ChatOptions, MediaInfo, MediaSpan, Message, Prompt, Sizing

_LOW_DETAIL_PIXELS = 512 * 512


class WholeProcessor(Processor):
    """It alone may run a checkpoint's code, and only under `trust_remote_code`."""

    def read_config(self) -> PreTrainedConfig:
        return read_vllm_config(self.model.checkpoint, self.model.settings.trust_remote_code)

    @cached_property
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            return super().tokenizer
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.model.settings.trust_remote_code
            )
        except (ImportError, OSError, ValueError) as error:
            raise refusal("transformers cannot load its tokenizer", error) from error
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise LoadError("its tokenizer is not one of the tokenizers library's. Serve it with engine: remote")
        return tokenizer


class _Template(ChatTemplate):
    def with_spaces(self, rendered: str) -> str:
        """Puts a space into each control token that a user has typed, so that any tokenizer reads it as text."""
        return rendered.replace(self._mark, " ")


class WholeVisionProcessor(WholeProcessor, MultimodalProcessor):
    """An image's one piece is its pixels, [height, width, 3]. Only vLLM knows how many tokens it becomes."""

    def resized_size(self, width: int, height: int, detail: Sizing) -> tuple[int, int]:
        """This is the size that vLLM's processor is given."""
        area = width * height
        bounds = self.configured_pixels(detail)
        min_pixels, max_pixels = bounds.replacing(1, _LOW_DETAIL_PIXELS if detail == "low" else area)
        if detail == "low":
            max_pixels = min(max_pixels, _LOW_DETAIL_PIXELS)
        scale = math.sqrt(min(max(area, min_pixels), max_pixels) / area)
        return max(int(width * scale), 1), max(int(height * scale), 1)

    def prepare(self, key: str, image: Image, detail: Sizing) -> Prepared:
        size = self.resized_size(image.width, image.height, detail)
        if size != image.size:
            image = image.resize(size, Resampling.BICUBIC)
        return MediaInfo(key, (), 0), [np.asarray(image)]

    def image_tokens(self, width: int, height: int, detail: Sizing) -> int:
        return 0

    def load_preprocessing(self) -> None:
        super().load_preprocessing()
        self._placeholder(1)

    def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        media = media_of(messages)
        if not media:
            return super().prompt(messages, options)
        if self._writes_control_tokens:
            text = self.render(messages, options)
            num_places = text.count(self._placeholder(1))
        else:
            text, num_places = self._render_with_placeholders(messages, options)
        if num_places != len(media):
            raise invalid("messages", "the model's chat template has no place for images in that role")
        spans = tuple(MediaSpan(info.key, np.empty(0, np.int64)) for info in media)
        return Prompt(self.template.encode(text), spans)

    @cached_property
    def template(self) -> _Template:
        if self._template_marker is None:
            return _Template(self.tokenizer, self.template_source, self.context, add_special_tokens=True)
        return _Template(self.tokenizer, self.template_source, self.context, self.as_part, add_special_tokens=True)

    def _render_with_placeholders(self, messages: list[Message], options: ChatOptions) -> tuple[str, int]:
        """For a template that writes no image tokens. Returns the prompt, and the number of placeholders in it.

        vLLM may find such a placeholder by decoding the prompt and encoding it again. So what a user has typed is
        broken by a space wherever it spells a control token or a placeholder.
        """
        stand_in = secrets.token_hex(16)
        as_text = [
            replace(message, parts=tuple(part if isinstance(part, str) else stand_in for part in message.parts))
            for message in messages
        ]
        first, *rest = self.template.with_spaces(self.render(as_text, options)).split(stand_in)
        # The number in a placeholder such as <|image_1|> may be any.
        spelling = re.escape(self._placeholder(1)).replace("1", r"\d+")

        def break_up(text: str) -> str:
            return re.sub(spelling, lambda typed: f"{typed[0][0]} {typed[0][1:]}", text)

        after = (self._placeholder(number) + break_up(text) for number, text in enumerate(rest, start=1))
        return break_up(first) + "".join(after), len(rest)

    def _placeholder(self, number: int) -> str:
        """What stands for an image in the prompt. Where the template reads only strings, vLLM's model says."""
        if self._template_marker:
            return self._template_marker
        placeholder = self._vllm_model_class.get_placeholder_str("image", number)
        if not placeholder:
            raise LoadError("its chat template has no place for an image; set chat_template")
        return str(placeholder)

    @cached_property
    def _vllm_model_class(self) -> Any:
        from triptych.engines.vllm.internals import ModelConfig, get_model_cls

        trust_remote_code = self.model.settings.trust_remote_code
        model_class = get_model_cls(ModelConfig(str(self.folder), trust_remote_code=trust_remote_code))
        if not hasattr(model_class, "get_placeholder_str"):
            raise LoadError("its config has a vision encoder, but vLLM's model for it takes only text")
        return model_class

    @cached_property
    def _writes_control_tokens(self) -> bool:
        """Whether the template marks an image by added tokens alone, which no user's text can spell."""
        if not self._template_marker:
            return False
        token_ids = self.tokenizer.encode(self._template_marker, add_special_tokens=False)
        return set(token_ids) <= self.tokenizer.added_tokens_decoder.keys()

    @cached_property
    def _template_marker(self) -> str | None:
        """What the template writes for an image, without the space around it. None if it reads no such part."""

        def render(*parts: dict[str, str]) -> str:
            messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "§"}]}]
            return str(self.tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False))

        source = None if isinstance(self.template_source, dict) else self.template_source
        try:
            without_image = render()
            with_image = render({"type": "image"})
        except (TemplateError, TypeError, ValueError):
            return None
        if "'§'" in without_image:
            return None
        before, _, after = without_image.partition("§")
        return with_image.removeprefix(before).removesuffix(after).replace("§", "").strip() or None
