"""One window while it is being decoded."""

from dataclasses import dataclass, field

from triptych.transcription.types import DecodingParams, Language, Window
from triptych.types import Embeddings


@dataclass(eq=False)
class Sequence:
    """`output` has the sampled tokens, without the one that ends them. `logprobs` includes that one's."""

    embeddings: Embeddings
    window: Window
    params: DecodingParams
    language: Language | None = None
    prefix: list[int] = field(default_factory=list)
    output: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    no_speech_prob: float = 0.0
    is_finished: bool = False

    @property
    def length(self) -> int:
        return len(self.prefix) + len(self.output)

    @property
    def avg_logprob(self) -> float:
        return sum(self.logprobs) / len(self.logprobs)
