"""What a pipeline's function is given: a handle for each of the graph's models."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

from triptych.pipelines.file import File

if TYPE_CHECKING:
    from pydantic import BaseModel

    from triptych.transcription.types import Transcript

Schema = TypeVar("Schema", bound="BaseModel")
Content = str | File | Sequence[str | File]
Detail = Literal["auto", "low", "high"]


@dataclass(frozen=True)
class Chunk:
    """A piece of a document for search. `pages` count from 0, and `boxes` say where on them its text is."""

    text: str
    headings: list[str]
    pages: list[int]
    boxes: list[dict[str, Any]]
    tokens: int


@dataclass(frozen=True)
class ParsedDocument(Generic[Schema]):
    """`pages`, `outline` and `citations` are as /v1/ocr gives them. `reply` is all that the route would answer."""

    markdown: str
    pages: list[dict[str, Any]] = field(default_factory=list)
    outline: list[dict[str, Any]] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    annotation: Schema | None = None
    citations: Any = None
    reply: dict[str, Any] = field(default_factory=dict, repr=False)


class ModelHandle(Protocol):
    """Each method's further `options` are the keys of its route's body, and have the same limits.

    A method that the model's kind does not have raises `BadRequest`.
    """

    async def chat(self, content: Content, *, system: str = "", detail: Detail = "auto", **options: Any) -> str:
        """The answer to one message of texts and files. The option `messages` has the turns before it."""

    def stream_chat(
        self, content: Content, *, system: str = "", detail: Detail = "auto", **options: Any
    ) -> AsyncGenerator[str, None]:
        """Like `chat`, but it yields the answer in pieces."""

    async def extract(
        self, content: Content, schema: type[Schema], *, system: str = "", detail: Detail = "auto", **options: Any
    ) -> Schema:
        """Like `chat`, but the answer is kept to a pydantic model's schema, and returned as an instance of it."""

    async def parse(
        self, file: File, *, chunk_tokens: int | None = None, schema: type[Schema] | None = None, **options: Any
    ) -> ParsedDocument[Schema]:
        """With `schema`, a chat model fills it from the document. A page that fails raises `BadRequest`."""

    async def generate_image(self, prompt: str, *, images: Sequence[File] = (), **options: Any) -> File:
        """With `images`, it edits them."""

    async def embed(
        self, inputs: Sequence[str | File], *, input_type: str | None = None, dimensions: int | None = None
    ) -> list[list[float]]:
        """A vector for each text or image."""

    async def rerank(self, query: str, documents: Sequence[str]) -> list[float]:
        """A score for each document, in the same order."""

    async def transcribe(self, file: File, **options: Any) -> "Transcript":
        """The options are `language`, `prompt`, `temperature`, `word_timestamps` and `translate`."""

    async def __call__(self, item: Any) -> Any:
        """Gives one item to your own stage, and returns its result."""


class Models(Mapping[str, ModelHandle]):
    """The models and the stages of the config, by name. A test may give its own objects as `handles`."""

    def __init__(self, handles: Mapping[str, Any], fetch: Callable[[str], Awaitable[File]] | None = None) -> None:
        self._handles = handles
        self._fetch = fetch

    def __getitem__(self, name: str) -> ModelHandle:
        if name not in self._handles:
            raise KeyError(f"this pipeline has no model {name!r}. It has {', '.join(self._handles) or 'none'}")
        handle: ModelHandle = self._handles[name]
        return handle

    def __iter__(self) -> Iterator[str]:
        return iter(self._handles)

    def __len__(self) -> int:
        return len(self._handles)

    async def fetch(self, url: str) -> File:
        """Fetches a URL or a data URL within the config's `limits`, as a `File` argument is fetched."""
        if self._fetch is None:
            raise RuntimeError("these Models were made without a `fetch`")
        return await self._fetch(url)
