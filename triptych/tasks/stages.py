"""One model's stages, as a task sees them, wherever they run."""

from collections.abc import AsyncGenerator
from typing import Protocol

from triptych.types import Blob, Medium, Message, Options, Prompt, TextChunk


class Stages(Protocol):
    """Embeddings are opaque to a task. It only passes them on."""

    async def describe(self, blob: Blob) -> tuple[Medium, object | None]:
        """A medium's layout, and its embeddings if they are cached."""

    async def embed(self, blob: Blob) -> object: ...

    async def prompt(self, messages: list[Message], options: Options) -> Prompt: ...

    def generate(
        self, prompt: Prompt, embeddings: list[object], options: Options
    ) -> AsyncGenerator[TextChunk, None]: ...
