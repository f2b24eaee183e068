"""The calls that a page makes to its stages, beside those that it shares with chat."""

from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Protocol, Self, TypeAlias

from triptych.chat.calls import ChatMedia
from triptych.documents import office
from triptych.documents.layout import as_jpeg, lay_out, with_images
from triptych.documents.searchable import ScannedText, searchable_pdf
from triptych.documents.types import PageOptions, PagePlan, ParserOutput, Reading
from triptych.documents.whole.bookmarks import ReadBookmarks
from triptych.graph.calls import Call, Ref
from triptych.graph.media_stage import MEDIA, MediaStage, load_document_bytes
from triptych.text.dialect import DEFAULT_DPI, BaseDialect
from triptych.text.page import Page
from triptych.types import Document, Embeddings, MediaInfo, PageRef

if TYPE_CHECKING:
    from triptych.chat.decoder import Decoder
    from triptych.media.pages.source import PageSource


class PageProcessor(Protocol):
    """What a page's steps need of the `media` stage. Without a model, there is no dialect."""

    @property
    def pages(self) -> "PageSource": ...

    @property
    def dialect(self) -> BaseDialect | None: ...


PageMedia: TypeAlias = MediaStage[PageProcessor]


@dataclass(frozen=True)
class CheckParser(Call[ChatMedia, None]):
    """Refuses a model that does not parse pages."""

    stage = MEDIA

    async def run(self, media: ChatMedia) -> None:
        media.processor.check_parses()


@dataclass(frozen=True)
class OpenDocument(Call[PageMedia, tuple[int, bool]]):
    """Returns the number of pages, and whether it is an office or web file."""

    stage = MEDIA
    document: Document

    async def run(self, media: PageMedia) -> tuple[int, bool]:
        document = await load_document_bytes(self.document)
        pages = media.processor.pages
        return await media.threads.run(lambda: (office.count_pages(pages, document), office.is_office(document)))


@dataclass(frozen=True)
class MakeSearchablePdf(Call[PageMedia, bytes]):
    stage = MEDIA
    document: Document
    texts: list[ScannedText]

    async def run(self, media: PageMedia) -> bytes:
        document = await load_document_bytes(self.document)
        return await media.threads.run(lambda: searchable_pdf(media.processor.pages, document, self.texts), "images")


@dataclass(frozen=True)
class PlanPage(Call[PageMedia, Page | PagePlan]):
    """Reads a page's text layer. If that leaves nothing for the model, it returns the finished page."""

    stage = MEDIA
    page: PageRef
    options: PageOptions
    # The `layout` stage will see the plan, so a page with any block is not finished.
    has_layout: bool = False

    async def run(self, media: PageMedia) -> Page | PagePlan:
        from triptych.documents.layer.call import ReadTextLayer

        processor = media.processor
        page = replace(self.page, document=await load_document_bytes(self.page.document))

        def work() -> Page | PagePlan:
            if finished := office.read_page(processor.pages, page, self.options.with_images):
                return finished
            plan = None
            if self.options.mode != "model":
                plan = processor.pages.call_pdf(page.document, ReadTextLayer(page.index, page_dpi(processor)))
            bookmarks = processor.pages.call_pdf(page.document, ReadBookmarks(page.index)) or ()
            plan = replace(plan or PagePlan(is_scan=True), bookmarks=bookmarks)
            if self.options.mode != "text":
                goes_on = plan.is_scan or plan.crops or (self.has_layout and plan.blocks)
                return plan if goes_on else _finish(processor, page, plan, (), self.options)
            # Only a scan's pixels tell whether it is blank.
            readings = (Reading(processor.pages.inspect(page, page_dpi(processor))[1]),) if plan.is_scan else ()
            return _finish(processor, page, plan, readings, self.options)

        return await media.threads.decode(work, queue="images")


@dataclass(frozen=True)
class RenderPage(Call[PageMedia, bytes]):
    """The page as it is displayed, as a JPEG."""

    stage = MEDIA
    page: PageRef

    async def run(self, media: PageMedia) -> bytes:
        processor = media.processor
        page = replace(self.page, document=await load_document_bytes(self.page.document))
        return await media.threads.run(lambda: as_jpeg(processor.pages.render(page, page_dpi(processor))[0]), "images")


@dataclass(frozen=True)
class ReadPage(Call["Decoder", ParserOutput]):
    stage = "decoder"
    gives_way = True
    media_info: MediaInfo
    embeddings: Ref[Embeddings]
    options: PageOptions

    def in_background(self) -> Self:
        return replace(self, options=replace(self.options, background=True))

    async def run(self, decoder: "Decoder") -> ParserOutput:
        from triptych.documents.reader import PageReader
        from triptych.models.multimodal import SupportsPages

        processor = decoder.processor
        assert isinstance(processor, SupportsPages) and processor.dialect
        reader = PageReader(processor, processor.dialect, decoder.engine)
        return await reader.read(self.media_info, [await self.embeddings.get()], self.options)


@dataclass(frozen=True)
class LayOutPage(Call[PageMedia, Page]):
    """Puts the model's readings into the page's plan. The page is rendered again only if the options ask for images."""

    stage = MEDIA
    page: PageRef
    plan: PagePlan
    readings: tuple[Reading, ...]
    options: PageOptions

    async def run(self, media: PageMedia) -> Page:
        page = self.page
        if self.options.with_images or self.options.with_page:
            page = replace(page, document=await load_document_bytes(page.document))
        return await media.threads.run(
            lambda: _finish(media.processor, page, self.plan, self.readings, self.options), queue="images"
        )


def page_dpi(processor: PageProcessor) -> int:
    return processor.dialect.dpi if processor.dialect else DEFAULT_DPI


def _finish(
    processor: PageProcessor, page: PageRef, plan: PagePlan, readings: tuple[Reading, ...], options: PageOptions
) -> Page:
    result = lay_out(page.index, plan, readings, processor.dialect, options.mode)
    return with_images(result, cache(lambda: processor.pages.render(page, page_dpi(processor))[0]), options)
