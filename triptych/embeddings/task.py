"""The embedding and reranking tasks: texts or images in, vectors or scores out."""

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import ClassVar

from triptych.chat.media import all_at_once, for_each_part
from triptych.embeddings.calls import EncodeImage, EncodeTexts, PreprocessImage
from triptych.embeddings.layout import Layout
from triptych.embeddings.types import EmbedResult, EncoderOutput, RerankResult
from triptych.errors import BadRequest, invalid
from triptych.graph.kind import TaskContext
from triptych.media.fetch import Fetcher
from triptych.types import ImageUrl, PageRef

# A large request goes to the encoder in parts, a few at a time. So it spreads over the replicas, a small request
# waits for little of it, and a replica's death loses little of it.
TEXTS_PER_CALL = 64
_CALLS_PER_REPLICA = 2
_IMAGES_PER_REPLICA = 16
_SURROGATE = re.compile("[\ud800-\udfff]")


class EmbedTask:
    refusal: ClassVar[str] = "does not make embeddings"

    def __init__(self, context: TaskContext, layout: Layout) -> None:
        self._context = context
        self._layout = layout

    async def embed(
        self,
        inputs: Sequence[str | ImageUrl],
        *,
        input_type: str | None = None,
        dimensions: int | None = None,
        truncate: bool = True,
    ) -> EmbedResult:
        """`input_type` chooses one of the model's prompts. A text that is too long is cut, or else refused."""
        if isinstance(inputs, str):
            raise invalid("input", "give a list of inputs, not one string")
        if dimensions is not None and dimensions < 1:
            raise invalid("dimensions", "it must be at least 1")
        prompt = self._layout.prompt(input_type)
        images = {index: each for index, each in enumerate(inputs) if isinstance(each, ImageUrl)}
        texts = {index: _checked(each, f"input[{index}]") for index, each in enumerate(inputs) if index not in images}
        self._check_images(list(images.values()))

        call = partial(EncodeTexts, prompt=prompt, query=None, truncate=truncate, dimensions=dimensions)
        of_texts, of_images = await all_at_once(
            [_encode_texts(self._context, texts, "input", call), self._encode_images(images, dimensions)]
        )
        outputs = [output for _, output in sorted((of_texts | of_images).items())]
        return EmbedResult(
            [output.values.tolist() for output in outputs],
            sum(output.tokens for output in outputs),
            [output.truncated for output in outputs],
        )

    def _check_images(self, images: list[ImageUrl]) -> None:
        model = self._context.model
        max_images = self._context.limits.max_images
        if images and "image" not in model.family_spec.modalities:
            raise BadRequest(f"model '{model.name}' reads only text.", "unsupported_content").at(images[0].param)
        if len(images) > max_images:
            message = f"The request has {len(images)} images, over the limit of {max_images}."
            raise BadRequest(message, "too_many_images", "input")

    async def _encode_images(self, images: Mapping[int, ImageUrl], dimensions: int | None) -> dict[int, EncoderOutput]:
        context = self._context
        fetcher = Fetcher(context.limits)
        in_flight = asyncio.Semaphore(_IMAGES_PER_REPLICA * context.model.settings.encoder.replica_limit)

        async def preprocess(image: ImageUrl) -> EncodeImage:
            if isinstance(image.url, PageRef):
                raise BadRequest("a page of a document cannot be embedded; send an image.", "unsupported_content")
            data = await fetcher.fetch(image.url) if isinstance(image.url, str) else image.url
            async with in_flight, context.input_slot:
                _, pixels = await context.client.store(PreprocessImage(data))
            return EncodeImage(pixels, dimensions=dimensions)

        async def encode(call: EncodeImage) -> EncoderOutput:
            async with in_flight:
                (output,) = await context.client.call(call)
            return output

        # Every image is decoded first, so that a bad one is refused before the others have used the encoder.
        with context.pending.expect(encoder=len(images)):
            calls = await for_each_part(preprocess, images.values())
            return dict(zip(images, await all_at_once([encode(call) for call in calls]), strict=True))


class RerankTask:
    refusal: ClassVar[str] = "does not rerank"

    def __init__(self, context: TaskContext, layout: Layout) -> None:
        self._context = context
        self._layout = layout

    async def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = True) -> RerankResult:
        """A pair that is too long loses tokens from its longer text, or else is refused."""
        if isinstance(documents, str):
            raise invalid("documents", "give a list of documents, not one string")
        texts = {index: _checked(each, f"documents[{index}]") for index, each in enumerate(documents)}
        prompt = self._layout.default_prompt
        call = partial(EncodeTexts, prompt=prompt, query=_checked(query, "query"), truncate=truncate)
        by_index = await _encode_texts(self._context, texts, "documents", call)
        outputs = [by_index[index] for index in texts]
        return RerankResult(
            [output.values.item() for output in outputs],
            sum(output.tokens for output in outputs),
            [output.truncated for output in outputs],
        )


def _checked(text: object, param: str) -> str:
    if not isinstance(text, str):
        raise invalid(param, f"it must be text, not {type(text).__name__}")
    if not text.isascii() and _SURROGATE.search(text):
        raise invalid(param, "it has a lone surrogate, so it is not Unicode text")
    return text


async def _encode_texts(
    context: TaskContext, texts: Mapping[int, str], param: str, call: Callable[[list[str], list[str]], EncodeTexts]
) -> dict[int, EncoderOutput]:
    """Each call has texts of about one length. The longest go first, because they are the ones that may be refused."""
    order = sorted(texts, key=lambda index: -len(texts[index]))
    parts = [order[start : start + TEXTS_PER_CALL] for start in range(0, len(order), TEXTS_PER_CALL)]
    in_flight = asyncio.Semaphore(_CALLS_PER_REPLICA * context.model.settings.encoder.replica_limit)

    async def encode(part: list[int]) -> list[EncoderOutput]:
        with context.pending.expect(encoder=1):
            async with in_flight:
                params = [f"{param}[{index}]" for index in part]
                return await context.client.call(call([texts[index] for index in part], params))

    replies = await all_at_once([encode(part) for part in parts])
    return dict(zip(order, (output for reply in replies for output in reply), strict=True))
