"""One model's stages, as a task sees them, wherever they run."""

from collections.abc import AsyncGenerator
from typing import Protocol

from triptych.text.page import Page
from triptych.types import (
    ChatOptions,
    Document,
    MediaInfo,
    MediaSource,
    Message,
    PageInfo,
    PageOptions,
    PageRef,
    ParserOutput,
    Prompt,
    TextChunk,
)


class Stages(Protocol):
    """Embeddings are opaque to a task. It only passes them on."""

    async def check_context(self, sources: list[MediaSource]) -> int:
        """Refuses images whose headers show that they cannot all fit the context. Returns the context's length."""

    async def describe(self, source: MediaSource) -> tuple[MediaInfo, object | None]:
        """A medium's layout, and its embeddings if they are cached."""

    async def embed(self, source: MediaSource) -> object: ...

    async def share(self, value: object) -> object:
        """What stands for a large value in calls to the stages."""

    async def check_layout(self, media_info: MediaInfo, width: int) -> None: ...

    async def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt: ...

    def generate(
        self, prompt: Prompt, embeddings: list[object], options: ChatOptions
    ) -> AsyncGenerator[TextChunk, None]: ...

    async def open(self, data: bytes, password: str | None, to_parse: bool) -> tuple[Document, int]:
        """The document, and how many pages it has."""

    async def read(self, media_info: MediaInfo, embeddings: object, options: PageOptions) -> ParserOutput: ...

    async def lay_out(self, page: PageRef, page_info: PageInfo, output: ParserOutput, options: PageOptions) -> Page: ...
