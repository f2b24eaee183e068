"""The part of a chat model's `media` stage that is the same for every model: it checks and decodes files."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
from PIL.Image import Image

from triptych.errors import BadRequest
from triptych.media.images import decode_image, open_image
from triptych.media.pages.source import PageSource
from triptych.media.recording import Recording
from triptych.models.model import Model
from triptych.settings import Limits
from triptych.text.dialect import DEFAULT_DPI, BaseDialect
from triptych.types import (
    ChatOptions,
    ClipRef,
    Document,
    MediaInfo,
    MediaSource,
    Message,
    PageRef,
    Prompt,
    RawPrompt,
    Sizing,
)

Prepared = tuple[MediaInfo, list[np.ndarray]]


class FileProcessor(ABC):
    """Its methods are thread-safe. A document parser has a `dialect`."""

    def __init__(self, model: Model, limits: Limits, pages: PageSource, dialect: BaseDialect | None = None) -> None:
        self._model = model
        self._limits = limits
        self.pages = pages
        self.dialect = dialect
        self._dpi = dialect.dpi if dialect else DEFAULT_DPI

    @abstractmethod
    def check_context(self, sources: list[MediaSource]) -> int:
        """Refuses images whose headers show that they cannot all fit the context. Returns the context's length."""

    @abstractmethod
    def prepare_image(self, source: MediaSource, image: Image, detail: Sizing) -> Prepared:
        """`image` is the source's upright RGB pixels."""

    @abstractmethod
    def prepare_clip(self, source: MediaSource, clip: ClipRef, recording: Recording) -> Prepared: ...

    @abstractmethod
    def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt: ...

    @abstractmethod
    def raw_prompt(self, given: RawPrompt, options: ChatOptions) -> Prompt: ...

    @abstractmethod
    def detokenize(self, token_ids: list[int]) -> str: ...

    def count_pages(self, document: Document, to_parse: bool) -> int:
        if to_parse:
            self.check_parses()
        return self.pages.count(document)

    def check_parses(self) -> None:
        if not self.dialect:
            raise BadRequest(f"'{self._model.name}' does not parse pages.", "unsupported_model").at("model")

    def check(self, source: MediaSource) -> None:
        """Refuses a file whose header is damaged or exceeds a limit, without decoding the file."""
        if isinstance(source.data, bytes):
            open_image(source.data, self._limits.max_pixels)
        elif isinstance(source.data, ClipRef):
            _ = self._recording(source.data).packets

    def decode(self, data: bytes, detail: Sizing) -> Image:
        return decode_image(data, self._limits.max_pixels)

    def prepare(self, source: MediaSource) -> Prepared:
        """Decodes an image, a page or a clip into pieces. A page to parse has none if it is blank, or has parts."""
        if isinstance(source.data, ClipRef):
            media_info, pieces = self.prepare_clip(source, source.data, self._recording(source.data))
            return replace(media_info, adapter=source.adapter), pieces
        page_info = None
        if not isinstance(source.data, PageRef):
            image = self.decode(source.data, source.detail)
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
        media_info, pieces = self.prepare_image(source, image, detail)
        return replace(media_info, adapter=source.adapter, page=page_info), pieces

    def _recording(self, clip: ClipRef) -> Recording:
        return Recording(clip.document.data, clip.options.kind, self._limits)
