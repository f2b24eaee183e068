"""The parse task's steps for one page, in the order in which a job's stages run them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from triptych.documents.page import Page
from triptych.jobs.work import Work
from triptych.model import Model
from triptych.tasks.parse import blank_page, upright
from triptych.types import Document, PageFacts, PageOf, PageOptions, Reading

if TYPE_CHECKING:
    from triptych.stages.decoder import Decoder
    from triptych.stages.encoder import Encoder
    from triptych.stages.media import Media


@dataclass(frozen=True)
class Parsing:
    """`columns` gives a finished page's fields."""

    model: Model
    options: PageOptions
    columns: Callable[[Page], dict[str, Any]]

    def check(self, media: "Media") -> None:
        media.check_parses()

    def prepare(self, media: "Media", work: Work, data: Document) -> Work:
        """Rows cannot flow back. So a page whose direction is in doubt is drawn at each likely turn."""

        def drawn(attempt: int) -> Any:
            return media.prepare(
                self.model.blob(PageOf(data, work.fields["page"], attempt), "high", self.options.adapter)
            )

        first = drawn(0)
        if (facts := first[0].page).blank:
            return work.finished(**self.columns(blank_page(work.fields["page"], facts)))
        return replace(work, payload=[first, *map(drawn, range(1, len(facts.turns)))])

    async def encode(self, encoder: "Encoder", work: Work) -> Work:
        return replace(work, payload=[(m, await encoder.encode(pieces, m.adapter)) for m, pieces in work.payload])

    async def decode(self, decoder: "Decoder", work: Work) -> Work:
        from triptych.documents.layout import lay_out

        async def read(attempt: int) -> tuple[PageFacts, Reading]:
            medium, embeddings = work.payload[attempt]
            return medium.page, await decoder.pages.read(medium, [embeddings], self.options)

        facts, reading = await upright(*await read(0), read)
        page, dialect = work.fields["page"], decoder.pages.dialect
        return work.finished(
            **await asyncio.to_thread(lambda: self.columns(lay_out(page, facts, reading, dialect, None)))
        )
