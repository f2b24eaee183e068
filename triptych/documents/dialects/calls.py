"""The calls that a page makes when it is read by chat, beside those of any chat request."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from PIL import Image

from triptych.documents.calls import PageMedia
from triptych.documents.dialects.dialect import Size
from triptych.documents.dialects.images import enlarge_to, pad_to_aspect
from triptych.documents.dialects.transcribe import transcribe
from triptych.documents.types import ParserOutput
from triptych.documents.views import as_png
from triptych.graph.calls import Call, Ref
from triptych.graph.media_stage import MEDIA
from triptych.text.dialect import BaseDialect
from triptych.text.page import Block
from triptych.types import Box, ChatOptions, Embeddings, Prompt

if TYPE_CHECKING:
    from triptych.chat.decoder import Decoder

# The processors of most families refuse an image of 200 to 1.
_MAX_ASPECT = 150


@dataclass(frozen=True)
class Cut:
    """A part of an image, which is then rotated by quarter turns anticlockwise, and sized for the model."""

    box: Box
    rotation: int
    resize: Callable[[Image.Image], Image.Image]
    min_side: int = 0

    def apply(self, image: Image.Image) -> Image.Image:
        left, top, right, bottom = (round(value * side) for value, side in zip(self.box, image.size * 2, strict=True))
        part = image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
        part = pad_to_aspect(part.rotate(90 * self.rotation, expand=True), _MAX_ASPECT)
        return self.resize(enlarge_to(part, self.min_side))


@dataclass(frozen=True)
class CutImages(Call[PageMedia, list[tuple[bytes, Size]]]):
    """Each image as a PNG, with its size. The page is decoded once for all of them."""

    stage = MEDIA
    png: Ref[bytes]
    cuts: tuple[Cut, ...]

    async def run(self, media: PageMedia) -> list[tuple[bytes, Size]]:
        png = await self.png.get()

        def work() -> list[tuple[bytes, Size]]:
            page = Image.open(io.BytesIO(png))
            images = (cut.apply(page) for cut in self.cuts)
            return [(as_png(image), image.size) for image in images]

        return await media.threads.run(work, "images")


@dataclass(frozen=True)
class Transcribe(Call["Decoder", ParserOutput]):
    stage = "decoder"
    gives_way = True
    prompt: Prompt
    embeddings: list[Ref[Embeddings]]
    attempts: tuple[ChatOptions, ...]
    retries_truncated: bool
    may_reason: bool
    syntax: BaseDialect

    def in_background(self) -> Self:
        return replace(self, attempts=tuple(replace(options, background=True) for options in self.attempts))

    async def run(self, decoder: "Decoder") -> ParserOutput:
        """If every attempt fails, the one that read the most is kept."""
        embeddings = [await ref.get() for ref in self.embeddings]
        outputs: list[ParserOutput] = []
        for options in self.attempts:
            output = await transcribe(decoder, self.prompt, embeddings, options, self.syntax, self.may_reason)
            if output.end == "ok" or (output.end == "truncated" and not self.retries_truncated):
                return replace(output, retries=len(outputs))
            outputs.append(output)
        return replace(max(outputs, key=lambda output: len(output.text)), retries=len(outputs) - 1)


@dataclass(frozen=True)
class ReadBlocks(Call[PageMedia, list[Block]]):
    """Runs a grammar's reader, which would otherwise hold up the ingress or the decoder."""

    stage = MEDIA
    read: Callable[[], list[Block]]

    async def run(self, media: PageMedia) -> list[Block]:
        return await media.threads.run(self.read)
