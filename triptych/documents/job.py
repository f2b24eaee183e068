"""The parse task's steps for one page, in the order in which a job's stages run them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from triptych.documents.task import blank_page, upright
from triptych.jobs.work import Work
from triptych.models.model import Model
from triptych.text.page import Page
from triptych.types import Document, PageInfo, PageOptions, PageRef, ParserOutput

if TYPE_CHECKING:
    from triptych.chat.decoder import Decoder
    from triptych.chat.encoder import Encoder
    from triptych.chat.processor import MediaProcessor


@dataclass(frozen=True)
class Parsing:
    """`columns` gives a finished page's fields."""

    model: Model
    options: PageOptions
    columns: Callable[[Page], dict[str, Any]]

    def check(self, media: "MediaProcessor") -> None:
        media.check_parses()

    def prepare(self, media: "MediaProcessor", work: Work, data: Document) -> Work:
        """Rows cannot flow back. So a page whose direction is in doubt is drawn at each likely turn."""

        def drawn(attempt: int) -> Any:
            return media.prepare(
                self.model.media_source(PageRef(data, work.fields["page"], attempt), "high", self.options.adapter)
            )

        first = drawn(0)
        if (page_info := first[0].page).blank:
            return work.finished(**self.columns(blank_page(work.fields["page"], page_info)))
        return replace(work, payload=[first, *map(drawn, range(1, len(page_info.rotations)))])

    async def encode(self, encoder: "Encoder", work: Work) -> Work:
        return replace(work, payload=[(m, await encoder.encode(pieces, m.adapter)) for m, pieces in work.payload])

    async def decode(self, decoder: "Decoder", work: Work) -> Work:
        from triptych.documents.layout import lay_out

        async def read(attempt: int) -> tuple[PageInfo, ParserOutput]:
            media_info, embeddings = work.payload[attempt]
            return media_info.page, await decoder.pages.read(media_info, [embeddings], self.options)

        page_info, output = await upright(*await read(0), read)
        page, dialect = work.fields["page"], decoder.pages.dialect
        return work.finished(
            **await asyncio.to_thread(lambda: self.columns(lay_out(page, page_info, output, dialect, None)))
        )
