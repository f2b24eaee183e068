"""The decoder stage of a model that vLLM runs whole, with its own encoder."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING

from triptych.chat.decoder import Decoder
from triptych.types import ChatOptions, Embeddings, Prompt, TextChunk

if TYPE_CHECKING:
    from triptych.engines.vllm.engine import VllmEngine


class WholeDecoder(Decoder):
    engine: "VllmEngine"

    async def generate(
        self, prompt: Prompt, embeddings: Sequence[Embeddings], options: ChatOptions
    ) -> AsyncGenerator[TextChunk, None]:
        """`embeddings` are the images' pixels. Usage and the default `max_tokens` need the tokens that they become."""
        prompt = await self.engine.with_images(prompt, embeddings)
        async with aclosing(super().generate(prompt, (), options)) as chunks:
            async for chunk in chunks:
                yield chunk
