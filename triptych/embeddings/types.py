"""What the embedding and reranking tasks return, and what passes between their stages."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

# One input as a network takes it, by argument and without a batch axis: `input_ids`, or `pixel_values`.
Features = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class EmbedResult:
    """`vectors` and `truncated` are in the inputs' order. `tokens` counts what the model read of them all."""

    vectors: list[list[float]]
    tokens: int
    truncated: list[bool]


@dataclass(frozen=True)
class RerankResult:
    """`scores` and `truncated` are in the documents' order. `tokens` counts the query once for each document."""

    scores: list[float]
    tokens: int
    truncated: list[bool]


@dataclass(frozen=True)
class EncoderInput:
    """A text, a query with a document, or an image. An image's `tokens` are its patches."""

    features: Features
    tokens: int
    truncated: bool = False
    # The first tokens, which pooling leaves out.
    prompt_tokens: int = 0

    @property
    def is_image(self) -> bool:
        return "pixel_values" in self.features

    @property
    def length(self) -> int:
        """The positions that it takes in a batch. That is more than `tokens` if the model needs a fixed length."""
        return self.tokens if self.is_image else len(self.features["input_ids"])


@dataclass(frozen=True)
class EncoderOutput:
    """`values` is a vector, or one score."""

    values: NDArray[Any]
    tokens: int
    truncated: bool
