"""The body of a chat request. A parameter that could change the answer is either honoured or refused."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from triptych.types import Detail, ImageUrl, Message, Options

# Validation runs on the event loop, so its work is bounded.
_MOST_KEYS, _MOST_PARTS, _MOST_BIASES = 100, 4096, 1024

Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    # Keys that never change the answer, and keys that do not with one of the listed values.
    ignored: ClassVar[set[str]] = set()
    neutral: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_no_ops(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MOST_KEYS:
            raise ValueError(f"an object may have at most {_MOST_KEYS} keys")
        return {
            key: value
            for key, value in data.items()
            if value is not None and key not in cls.ignored and value not in cls.neutral.get(key, ())
        }


class Part(Body):
    ignored: ClassVar = {"cache_control"}


class TextPart(Part):
    type: Literal["text"]
    text: str


class ImageSource(Body):
    url: str
    detail: Detail = "auto"


class ImagePart(Part):
    type: Literal["image_url"]
    image_url: Annotated[ImageSource, BeforeValidator(lambda v: {"url": v} if isinstance(v, str) else v)]


class ChatMessage(Body):
    ignored: ClassVar = {"name", "annotations"}
    neutral: ClassVar = {"tool_calls": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[TextPart | ImagePart, Field(discriminator="type")]],
        Field(min_length=1),
        BeforeValidator(lambda v: [{"type": "text", "text": v}] if isinstance(v, str) else v),
    ]


class StreamOptions(Body):
    ignored: ClassVar = {"include_obfuscation"}

    include_usage: bool = False
    continuous_usage_stats: bool = False


def _few_parts(messages: Any) -> Any:
    if isinstance(messages, list):
        contents = (message.get("content") for message in messages[:_MOST_PARTS] if isinstance(message, dict))
        if max(len(messages), sum(len(c) if isinstance(c, list) else 1 for c in contents)) > _MOST_PARTS:
            raise ValueError(f"the messages may have at most {_MOST_PARTS} parts in all")
    return messages


def _few_biases(biases: Any) -> Any:
    if isinstance(biases, dict) and len(biases) > _MOST_BIASES:
        raise ValueError(f"at most {_MOST_BIASES} tokens may have a bias")
    return biases


class ChatRequest(Body):
    ignored: ClassVar = {
        "metadata", "parallel_tool_calls", "prompt_cache_key", "prompt_cache_retention", "safety_identifier",
        "service_tier", "store", "user",
    }  # fmt: skip
    neutral: ClassVar = {
        "functions": [[]],
        "logprobs": [False],
        "modalities": [["text"]],
        "n": [1],
        "response_format": [{"type": "text"}],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
        "top_logprobs": [0],
    }

    model: Annotated[str, Field(max_length=256)]
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True), BeforeValidator(_few_parts)]
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: int | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)] | None = (
        None
    )
    stop: Annotated[
        list[Stop], Field(max_length=16, fail_fast=True), BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
    ] = []
    ignore_eos: bool = False

    def conversation(self) -> list[Message]:
        return [
            Message(
                "system" if message.role == "developer" else message.role,
                tuple(
                    part.text
                    if isinstance(part, TextPart)
                    else ImageUrl(part.image_url.url, part.image_url.detail, f"messages[{i}].content[{j}].image_url")
                    for j, part in enumerate(message.content)
                ),
            )
            for i, message in enumerate(self.messages)
        ]

    def options(self) -> Options:
        shared = self.model_dump(include=Options.__dataclass_fields__.keys() - {"max_tokens", "stop"})
        return Options(max_tokens=self.max_completion_tokens or self.max_tokens, stop=tuple(self.stop), **shared)
