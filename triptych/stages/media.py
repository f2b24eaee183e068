"""The media stage, on CPUs: files become pieces, messages become token ids, and a parser's output becomes a page.

Its methods are safe in threads.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property

from triptych.answers.form import Forms
from triptych.documents.layout import as_jpeg, lay_out
from triptych.documents.page import Page
from triptych.documents.source import PageSource
from triptych.errors import BadRequest, check_fits, context_exceeded
from triptych.families import open_family
from triptych.families.vision import Prepared, VisionFamily, media_of
from triptych.media.images import decode_image, open_image, upright_size
from triptych.media.recording import Recording
from triptych.media.video import Video
from triptych.model import Model
from triptych.settings import Limits
from triptych.types import (
    Blob,
    ClipOf,
    Document,
    Medium,
    Message,
    Options,
    PageFacts,
    PageOf,
    PageOptions,
    Prompt,
    Reading,
)

# For a model that has no wish of its own.
_DPI = 144


class Media:
    def __init__(self, model: Model, limits: Limits, pages: PageSource) -> None:
        self._family, self._limits, self._pages = open_family(model), limits, pages
        self._family.load_preprocessing()
        self._dialect = self._family.dialect
        self._dpi = self._dialect.dpi if self._dialect else _DPI

    def count_pages(self, document: Document, to_parse: bool) -> int:
        if to_parse:
            self.check_parses()
        return self._pages.count(document)

    def check_parses(self) -> None:
        if not self._dialect:
            raise BadRequest(f"'{self._family.model.name}' does not parse pages.", "unsupported_model").at("model")

    def check(self, blob: Blob) -> None:
        """Refuses what the file's header gives away, without decoding it."""
        if isinstance(blob.data, bytes):
            open_image(blob.data, self._limits.max_pixels)
        elif isinstance(blob.data, ClipOf):
            _ = self._recording(blob.data).packets

    def check_context(self, blobs: list[Blob]) -> int:
        """Refuses images whose headers show that they cannot all fit the context. Returns the context's length."""
        assert isinstance(self._family, VisionFamily)
        tokens = 0
        for blob in blobs:
            # A damaged image is refused as it is decoded, with its place in the request.
            with suppress(BadRequest):
                if isinstance(blob.data, bytes):
                    tokens += self._family.image_tokens(*upright_size(blob.data, self._limits.max_pixels), blob.detail)
        if tokens > self._family.context:
            raise context_exceeded(f"over {tokens}", self._family.context)
        return self._family.context

    def check_layout(self, medium: Medium, width: int) -> None:
        """For embeddings that no encoder of ours has made."""
        family = self._family
        assert isinstance(family, VisionFamily)
        _ = family.template  # A parser has none, and refuses.
        if (medium.tokens, width) != (needed := (family.count_rows(medium), family.row_width)):
            raise BadRequest(
                f"the embeddings are {[medium.tokens, width]}, but this layout needs {list(needed)}.", "invalid_value"
            )

    def prepare(self, blob: Blob) -> Prepared:
        """A blank page that is to be parsed has no pieces."""
        assert isinstance(self._family, VisionFamily)
        if isinstance(blob.data, ClipOf):
            recording, options = self._recording(blob.data), blob.data.options
            if options.kind == "audio":
                medium, pieces = self._family.prepare_audio(blob.key, recording)
            else:
                medium, pieces = self._family.prepare_video(blob.key, Video(recording), options, blob.detail)
            return replace(medium, adapter=blob.adapter), pieces
        facts = None
        if not isinstance(blob.data, PageOf):
            image = decode_image(blob.data, self._limits.max_pixels)
        elif blob.data.attempt is None:
            image, _ = self._pages.render(blob.data, self._dpi)
        else:
            image, facts = self._pages.inspect(blob.data, self._dpi)
            if facts.blank:
                return Medium(blob.key, (), 0, page=facts), []
        medium, pieces = self._family.prepare(blob.key, image, blob.detail)
        return replace(medium, adapter=blob.adapter, page=facts), pieces

    def lay_out(self, page: PageOf, facts: PageFacts, reading: Reading, options: PageOptions) -> Page:
        assert self._dialect
        picture = cache(lambda: self._pages.render(page, self._dpi)[0])
        laid_out = lay_out(page.index, facts, reading, self._dialect, picture if options.with_images else None)
        return replace(laid_out, image=as_jpeg(picture())) if options.with_page else laid_out

    def prompt(self, messages: list[Message], options: Options) -> Prompt:
        """Refuses a prompt that is too long, or a schema that cannot be kept, before any image is encoded for it."""
        self._forms.check(messages, options)
        if (rows := sum(medium.tokens for medium in media_of(messages))) > self._family.context:
            raise context_exceeded(f"over {rows}", self._family.context)
        prompt = self._family.prompt(messages, options)
        check_fits(len(prompt.token_ids) + (options.max_tokens or 1), self._family.context)
        return replace(prompt, form=self._forms.form(prompt.token_ids, options))

    @cached_property
    def _forms(self) -> Forms:
        family = self._family
        return Forms(family.template, family.vocabulary, family.wraps_answers, bool(family.thinking_suffixes))

    def _recording(self, clip: ClipOf) -> Recording:
        return Recording(clip.document.data, clip.options.kind, self._limits)
