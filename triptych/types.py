"""What crosses stages. Nothing here imports torch, so the ingress can hold all of it."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

Detail = Literal["auto", "low", "high"]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class ImageUrl:
    """An image as a request names it. `param` is its place in the request, for error messages."""

    url: str
    detail: Detail
    param: str


@dataclass(frozen=True)
class Blob:
    """An image's file. `key` covers its bytes, the model's revision and every setting that changes its embeddings."""

    key: str
    data: bytes
    detail: Detail


@dataclass(frozen=True)
class Medium:
    """What a prompt must know of a medium. The family gives `grid` its meaning: rows and columns of tiles, say."""

    key: str
    grid: tuple[int, ...]
    tokens: int


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | ImageUrl | Medium, ...]


@dataclass(frozen=True)
class Embeddings:
    """One medium's rows, [tokens, width]. numpy has no bfloat16, so `data` holds the bytes of `dtype`."""

    data: np.ndarray
    dtype: str


@dataclass(frozen=True)
class MediaSpan:
    """Row i of the medium's embeddings replaces the prompt's token `indices[i]`. Indices ascend, with gaps."""

    key: str
    indices: np.ndarray


@dataclass(frozen=True)
class Prompt:
    """`positions` is [axes, tokens] for M-RoPE. Without it, a token's position is its index."""

    token_ids: list[int]
    media: tuple[MediaSpan, ...] = ()
    positions: np.ndarray | None = None


@dataclass(frozen=True)
class Sampling:
    """Settled decoding options. A temperature of 0 is greedy, and a `top_k` of 0 is no limit."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop_token_ids: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Options:
    """Decoding options as a request gives them. The decoder settles each None from the checkpoint."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False


@dataclass(frozen=True)
class TokenChunk:
    """An engine's new tokens. `cached_tokens` counts the prompt tokens that came from its prefix cache."""

    token_ids: list[int]
    finish_reason: FinishReason | None
    cached_tokens: int


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class TextChunk:
    """The decoder stage's new text and the tokens behind it, with the usage so far."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    usage: Usage
