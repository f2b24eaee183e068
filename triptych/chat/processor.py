"""What the `media` stage does for a chat model: files become pixels, and messages become token ids.

It decodes the files, and leaves all that depends on the model to the family's `Processor`. Its methods are thread-safe.
"""

import hashlib
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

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
from triptych.text.dialect import DEFAULT_DPI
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


class MediaProcessor:
    def __init__(self, model: Model, limits: Limits, pages: PageSource) -> None:
        self._processor = Family(model).processor
        self._limits = limits
        self.pages = pages
        self._processor.load_preprocessing()
        self.dialect = self._processor.dialect
        self._dpi = self.dialect.dpi if self.dialect else DEFAULT_DPI

    def count_pages(self, document: Document, to_parse: bool) -> int:
        if to_parse:
            self.check_parses()
        return self.pages.count(document)

    def check_parses(self) -> None:
        if not self.dialect:
            raise BadRequest(f"'{self._processor.model.name}' does not parse pages.", "unsupported_model").at("model")

    def check(self, source: MediaSource) -> None:
        """Refuses a file whose header is damaged or exceeds a limit, without decoding the file."""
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
                    width, height = upright_size(source.data, self._limits.max_pixels)
                    tokens += self._processor.image_tokens(width, height, source.detail)
        if tokens > self._processor.context:
            raise context_exceeded(f"over {tokens}", self._processor.context)
        return self._processor.context

    def prepare(self, source: MediaSource) -> Prepared:
        """Decodes an image, a page or a clip into pieces. A page to parse has none if it is blank, or has parts."""
        assert isinstance(self._processor, MultimodalProcessor)
        if isinstance(source.data, ClipRef):
            recording = self._recording(source.data)
            options = source.data.options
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
            image, _ = self.pages.render(source.data, self._dpi)
        else:
            image, page_info = self.pages.inspect(source.data, self._dpi)
            if page_info.blank or page_info.parts:
                return MediaInfo(source.key, (), 0, page=page_info), []
        detail = source.detail
        if page_info and page_info.crop:
            # A crop has its size already, and a formula fills a single tile.
            detail = "low" if page_info.crop.kind == "formula" else "auto"
        media_info, pieces = self._processor.prepare(source.key, image, detail)
        return replace(media_info, adapter=source.adapter, page=page_info), pieces

    def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        """Refuses a prompt that is too long, or a schema that cannot be enforced, before any image is encoded."""
        self._output_formats.check(messages, options)
        media_tokens = sum(media_info.tokens for media_info in media_of(messages))
        if media_tokens > self._processor.context:
            raise context_exceeded(f"over {media_tokens}", self._processor.context)
        prompt = self._processor.prompt(messages, options)
        check_fits(len(prompt.token_ids) + (options.max_tokens or 1), self._processor.context)
        form = self._output_formats.build(prompt.token_ids, options)
        return replace(prompt, form=form, affinity_key=_affinity_key(messages, options.adapter))

    @cached_property
    def _output_formats(self) -> OutputFormatBuilder:
        processor = self._processor
        return OutputFormatBuilder(
            processor.template, processor.vocabulary, processor.wraps_answers, bool(processor.thinking_suffixes)
        )

    def _recording(self, clip: ClipRef) -> Recording:
        return Recording(clip.document.data, clip.options.kind, self._limits)


def _affinity_key(messages: list[Message], adapter: str | None) -> str:
    """A digest of a conversation up to its first image, clip or user message, which its later requests share."""
    digest = hashlib.sha256(repr(adapter).encode())
    for message in messages:
        for part in message.parts:
            digest.update(repr(part.key if isinstance(part, MediaInfo) else part).encode())
            if isinstance(part, MediaInfo):
                return digest.hexdigest()
        if message.role == "user":
            break
    return digest.hexdigest()
