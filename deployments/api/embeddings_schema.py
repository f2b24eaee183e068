"""The bodies of /v1/embeddings, as OpenAI has it, and of /v1/rerank, as Cohere and Jina have it."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from deployments.api.body import Body
from triptych.types import ImageUrl

MAX_INPUTS = 2048


def _as_object(value: Any) -> Any:
    """A string stands for `{"text": ...}`. With one type for an item, a refusal can name its place."""
    return {"text": value} if isinstance(value, str) else value


class EmbeddingInput(Body):
    text: str | None = None
    image: str | None = None

    @model_validator(mode="after")
    def _text_or_image(self) -> Self:
        if (self.text is None) == (self.image is None):
            raise ValueError("give either text or image")
        return self


class RerankDocument(Body):
    text: str


_Input = Annotated[EmbeddingInput, BeforeValidator(_as_object, json_schema_input_type=str | EmbeddingInput)]
_Inputs = Annotated[list[_Input], Field(min_length=1, max_length=MAX_INPUTS)]
_Document = Annotated[RerankDocument, BeforeValidator(_as_object, json_schema_input_type=str | RerankDocument)]


class EmbeddingRequest(Body):
    ignored: ClassVar[set[str]] = {"user"}

    model: str
    input: _Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    input_type: str | None = None
    truncate: bool = True

    @field_validator("input", mode="before", json_schema_input_type=_Input | _Inputs)
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return [value]
        if value and isinstance(value[0], int | list):
            raise ValueError(
                "token ids are not read, because most clients make them with OpenAI's tokenizer, and not with this "
                "model's. Send text. In LangChain, set check_embedding_ctx_length=False"
            )
        return _bounded(value)

    def inputs(self) -> list[str | ImageUrl]:
        return [
            ImageUrl(each.image or "", "auto", f"input[{index}]") if each.text is None else each.text
            for index, each in enumerate(self.input)
        ]


class RerankRequest(Body):
    neutral: ClassVar[dict[str, list[Any]]] = {"rank_fields": [["text"]], "max_chunks_per_doc": [1]}

    model: str
    query: str
    documents: Annotated[list[_Document], Field(min_length=1, max_length=MAX_INPUTS)]
    top_n: PositiveInt | None = None
    return_documents: bool = False
    truncate: bool = True

    @field_validator("documents", mode="before")
    @classmethod
    def _few_enough(cls, value: Any) -> Any:
        return _bounded(value) if isinstance(value, list) else value


def _bounded(items: list[Any]) -> list[Any]:
    """Validation runs on the event loop, so a list that is too long is refused before its items are read."""
    if len(items) > MAX_INPUTS:
        raise ValueError(f"it has {len(items):,} items, over the limit of {MAX_INPUTS:,}. Send several requests")
    return items
