"""A chat model's processor, in the `media` stage: files become pixels, and messages become token ids.

Its methods are safe in threads.
"""

import hashlib
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from PIL.Image import Image

from triptych.errors import BadRequest, check_fits, context_exceeded
from triptych.media.images import decode_image, open_image, upright_size
from triptych.media.pages.source import PageSource
from triptych.media.recording import Recording
from triptych.media.video import Video
from triptych.models.family import Family
from triptych.models.model import Model
from triptych.models.multimodal import MultimodalProcessor, Prepared, SupportsAudio, SupportsVideo, media_of
from triptych.settings import Limits
from triptych.text.answers.output_format import OutputFormatBuilder
from triptych.types import (
    ChatOptions,
    ClipRef,
    Document,
    MediaInfo,
    MediaSource,
    Message,
    PageRef,
    Prompt,
)

# For a model that has no wish of its own.
_DPI = 144


class MediaProcessor:
    def __init__(self, model: Model, limits: Limits, pages: PageSource) -> None:
        self._processor, self._limits, self._pages = Family(model).processor, limits, pages
        self._processor.load_preprocessing()
        self.dialect = self._processor.dialect
        self._dpi = self.dialect.dpi if self.dialect else _DPI

    def count_pages(self, document: Document, to_parse: bool) -> int:
        if to_parse:
            self.check_parses()
        return self._pages.count(document)

    def check_parses(self) -> None:
        if not self.dialect:
            raise BadRequest(f"'{self._processor.model.name}' does not parse pages.", "unsupported_model").at("model")

    def check(self, source: MediaSource) -> None:
        """Refuses what the file's header gives away, without decoding it."""
        if isinstance(source.data, bytes):
            open_image(source.data, self._limits.max_pixels)
        elif isinstance(source.data, ClipRef):
            _ = self._recording(source.data).packets

    def check_context(self, sources: list[MediaSource]) -> int:
        """Refuses images whose headers show that they cannot all fit the context. Returns the context's length."""
        assert isinstance(self._processor, MultimodalProcessor)
        tokens = 0
        for source in sources:
            # A damaged image is refused as it is decoded, with its place in the request.
            with suppress(BadRequest):
                if isinstance(source.data, bytes):
                    tokens += self._processor.image_tokens(
                        *upright_size(source.data, self._limits.max_pixels), source.detail
                    )
        if tokens > self._processor.context:
            raise context_exceeded(f"over {tokens}", self._processor.context)
        return self._processor.context

    def prepare(self, source: MediaSource) -> Prepared:
        """A blank page that is to be parsed has no pieces."""
        assert isinstance(self._processor, MultimodalProcessor)
        if isinstance(source.data, ClipRef):
            recording, options = self._recording(source.data), source.data.options
            if options.kind == "audio":
                assert isinstance(self._processor, SupportsAudio)
                media_info, pieces = self._processor.prepare_audio(source.key, recording)
            else:
                assert isinstance(self._processor, SupportsVideo)
                media_info, pieces = self._processor.prepare_video(source.key, Video(recording), options, source.detail)
            return replace(media_info, adapter=source.adapter), pieces
        page_info = None
        if not isinstance(source.data, PageRef):
            image = decode_image(source.data, self._limits.max_pixels)
        elif source.data.attempt is None:
            image = self.render(source.data)
        else:
            image, page_info = self._pages.inspect(source.data, self._dpi)
            if page_info.blank:
                return MediaInfo(source.key, (), 0, page=page_info), []
        media_info, pieces = self._processor.prepare(source.key, image, source.detail)
        return replace(media_info, adapter=source.adapter, page=page_info), pieces

    def render(self, page: PageRef) -> Image:
        image, _ = self._pages.render(page, self._dpi)
        return image

    def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        """Refuses a prompt that is too long, or a schema that cannot be kept, before any image is encoded for it."""
        self._forms.check(messages, options)
        if (rows := sum(media_info.tokens for media_info in media_of(messages))) > self._processor.context:
            raise context_exceeded(f"over {rows}", self._processor.context)
        prompt = self._processor.prompt(messages, options)
        check_fits(len(prompt.token_ids) + (options.max_tokens or 1), self._processor.context)
        form = self._forms.build(prompt.token_ids, options)
        return replace(prompt, form=form, affinity_key=_affinity_key(messages, options.adapter))

    @cached_property
    def _forms(self) -> OutputFormatBuilder:
        processor = self._processor
        return OutputFormatBuilder(
            processor.template, processor.vocabulary, processor.wraps_answers, bool(processor.thinking_suffixes)
        )

    def _recording(self, clip: ClipRef) -> Recording:
        return Recording(clip.document.data, clip.options.kind, self._limits)


def _affinity_key(messages: list[Message], adapter: str | None) -> str:
    """A digest of what a conversation's later turns share: all up to its first image, clip or user message."""
    digest = hashlib.sha256(repr(adapter).encode())
    for message in messages:
        for part in message.parts:
            digest.update(repr(part.key if isinstance(part, MediaInfo) else part).encode())
            if isinstance(part, MediaInfo):
                return digest.hexdigest()
        if message.role == "user":
            break
    return digest.hexdigest()
