"""One model's stages, as a task sees them, wherever they run."""

from collections.abc import AsyncGenerator
from typing import Protocol

from triptych.documents.page import Page
from triptych.types import (
    Blob,
    Document,
    Medium,
    Message,
    Options,
    PageFacts,
    PageOf,
    PageOptions,
    Prompt,
    Reading,
    TextChunk,
)


class Stages(Protocol):
    """Embeddings are opaque to a task. It only passes them on."""

    async def check_context(self, blobs: list[Blob]) -> int:
        """Refuses images whose headers show that they cannot all fit the context. Returns the context's length."""

    async def describe(self, blob: Blob) -> tuple[Medium, object | None]:
        """A medium's layout, and its embeddings if they are cached."""

    async def embed(self, blob: Blob) -> object: ...

    async def share(self, value: object) -> object:
        """What stands for a large value in calls to the stages."""

    async def check_layout(self, medium: Medium, width: int) -> None: ...

    async def prompt(self, messages: list[Message], options: Options) -> Prompt: ...

    def generate(
        self, prompt: Prompt, embeddings: list[object], options: Options
    ) -> AsyncGenerator[TextChunk, None]: ...

    async def open(self, data: bytes, password: str | None, to_parse: bool) -> tuple[Document, int]:
        """The document, and how many pages it has."""

    async def read(self, medium: Medium, embeddings: object, options: PageOptions) -> Reading: ...

    async def lay_out(self, page: PageOf, facts: PageFacts, reading: Reading, options: PageOptions) -> Page: ...
