"""The calls that the embedding and reranking tasks make."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Self

from triptych.embeddings.types import EncoderInput, EncoderOutput
from triptych.graph.calls import Call, Ref, StoredCall
from triptych.graph.media_stage import MEDIA, MediaStage

if TYPE_CHECKING:
    from triptych.embeddings.encoder import PoolingEncoder
    from triptych.embeddings.images import ImagePreprocessor

ENCODER = "encoder"


@dataclass(frozen=True)
class PreprocessImage(StoredCall["MediaStage[ImagePreprocessor]", None, EncoderInput]):
    stage = MEDIA
    data: bytes

    async def run(self, media: "MediaStage[ImagePreprocessor]") -> tuple[None, EncoderInput]:
        return None, await media.threads.decode(partial(media.processor.preprocess, self.data), "images")


@dataclass(frozen=True)
class _EncoderCall(Call["PoolingEncoder", list[EncoderOutput]]):
    stage = ENCODER
    precedes_first_token = True
    gives_way = True
    dimensions: int | None = field(default=None, kw_only=True)
    background: bool = field(default=False, kw_only=True)

    def in_background(self) -> Self:
        return replace(self, background=True)


@dataclass(frozen=True)
class EncodeTexts(_EncoderCall):
    """With a `query`, each text is a document that is paired with it. `params` name the texts in a refusal."""

    texts: list[str]
    params: list[str]
    prompt: str
    query: str | None
    truncate: bool

    async def run(self, encoder: "PoolingEncoder") -> list[EncoderOutput]:
        inputs = await encoder.tokenize(self.texts, self.prompt, self.query)
        for param, each in zip(self.params, inputs, strict=True):
            encoder.tokenizer.check(each, param, self.truncate)
        return await encoder.encode(inputs, self.dimensions, self.background)


@dataclass(frozen=True)
class EncodeImage(_EncoderCall):
    image: Ref[EncoderInput]

    async def run(self, encoder: "PoolingEncoder") -> list[EncoderOutput]:
        return await encoder.encode([await self.image.get()], self.dimensions, self.background)
