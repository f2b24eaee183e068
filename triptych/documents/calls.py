"""The calls that a page makes to its stages, beside those that it shares with chat."""

from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Self

from triptych.chat.calls import ChatMedia
from triptych.documents.layout import as_jpeg, lay_out
from triptych.graph.calls import Call, Ref
from triptych.graph.media_stage import MEDIA, load_document_bytes
from triptych.text.page import Page
from triptych.types import Embeddings, MediaInfo, PageInfo, PageOptions, PageRef, ParserOutput

if TYPE_CHECKING:
    from triptych.chat.decoder import Decoder


@dataclass(frozen=True)
class CheckParser(Call[ChatMedia, None]):
    """Refuses a model that does not parse pages."""

    stage = MEDIA

    async def run(self, media: ChatMedia) -> None:
        media.processor.check_parses()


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
class LayOutPage(Call[ChatMedia, Page]):
    """Turns a parser's output into blocks. The page is rendered again only if the options ask for images."""

    stage = MEDIA
    page: PageRef
    page_info: PageInfo
    output: ParserOutput
    options: PageOptions

    async def run(self, media: ChatMedia) -> Page:
        page = self.page
        if self.options.with_images or self.options.with_page:
            page = replace(page, document=await load_document_bytes(page.document))

        def work() -> Page:
            assert media.processor.dialect
            render = cache(lambda: media.processor.render(page))
            crop_from = render if self.options.with_images else None
            result = lay_out(page.index, self.page_info, self.output, media.processor.dialect, crop_from)
            return replace(result, image=as_jpeg(render())) if self.options.with_page else result

        return await media.threads.run(work, queue="images")
