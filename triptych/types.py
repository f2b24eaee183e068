"""What crosses stages. Nothing here imports torch, so the ingress can hold all of it."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Detail = Literal["auto", "low", "high"]
Modality = Literal["image", "video", "audio"]
FinishReason = Literal["stop", "length", "tool_calls"]
ParserFinishReason = Literal["ok", "truncated", "repeated"]
# Left, top, right and bottom, as fractions of a page.
Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Document:
    """A file with pages, or a recording. `data` is its bytes, or between deployments a reference to them."""

    digest: str
    size: int
    data: Any = field(repr=False, compare=False)
    password: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class PageRef:
    """A page to parse has an `attempt`, which picks one of its likely turns. Any other is shown as it is."""

    document: Document
    index: int
    attempt: int | None = None


@dataclass(frozen=True)
class PageInfo:
    """A page as it is displayed, in pixels. `text` is its text layer, and `fields` are its form's entries.

    `rotations` are those that may set it upright, in quarter turns anticlockwise, the likeliest first. The model sees
    it at `rotation`.
    """

    width: int
    height: int
    dpi: int
    text: str = ""
    fields: tuple[tuple[str, Box], ...] = ()
    missing_fonts: bool = False
    blank: bool = False
    rotations: tuple[int, ...] = ()
    rotation: int = 0


@dataclass(frozen=True)
class ImageUrl:
    """An image as a request names or uploads it. `param` is its place in the request, for error messages."""

    url: str | bytes | PageRef
    detail: Detail
    param: str


@dataclass(frozen=True)
class FileUrl:
    url: str
    param: str


@dataclass(frozen=True)
class ClipOptions:
    """What to take from a recording. Each None is the model's choice. It is one of `among` that share the context."""

    kind: Literal["video", "audio"]
    fps: float | None = None
    max_frames: int | None = None
    use_audio: bool | None = None
    among: int = 1


@dataclass(frozen=True)
class ClipUrl:
    url: str | bytes
    detail: Detail
    options: ClipOptions
    param: str


@dataclass(frozen=True)
class ClipRef:
    document: Document
    options: ClipOptions


@dataclass(frozen=True)
class VideoStep:
    """One time step of a video: its rows and columns of tokens, and when it is shown. Keye shrinks `fast` ones."""

    rows: int
    columns: int
    seconds: float
    fast: bool = False


@dataclass(frozen=True)
class ClipInfo:
    """A recording as a model sees it. Sound alone has no steps. The sound's rows follow those of the steps."""

    steps: tuple[VideoStep, ...] = ()
    step_seconds: float = 0.0
    seconds: float = 0.0
    sound_tokens: int = 0


@dataclass(frozen=True)
class MediaSource:
    """A medium's source. `key` covers its bytes, the model's revision and all else that changes its embeddings."""

    key: str
    data: bytes | PageRef | ClipRef
    detail: Detail
    adapter: str | None = None  # only one that changes the encoder


@dataclass(frozen=True)
class MediaInfo:
    """What a prompt must know of a medium. The family gives `grid` its meaning: rows and columns of tiles, say."""

    key: str
    grid: tuple[int, ...]
    tokens: int
    adapter: str | None = None
    page: PageInfo | None = None
    clip: ClipInfo | None = None

    @property
    def kind(self) -> Modality:
        return "image" if not self.clip else "video" if self.clip.steps else "audio"

    @property
    def nbytes(self) -> int:
        """Roughly what a cache spends on it."""
        return 1024 + len(self.page.text) + sum(len(value) for value, _ in self.page.fields) if self.page else 0


@dataclass(frozen=True)
class Tool:
    """`definition` is for the chat template, as the request spells it. `schema` is that of the arguments."""

    name: str
    definition: dict[str, Any]
    schema: dict[str, Any]
    strict: bool = False


@dataclass(frozen=True)
class Message:
    """`extras` are keys that chat templates read: `tool_calls`, `tool_call_id` and `reasoning_content`."""

    role: str
    parts: tuple[str | ImageUrl | FileUrl | ClipUrl | MediaInfo, ...]
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Embeddings:
    """One medium's rows, [tokens, width]. numpy has no bfloat16, so `data` holds the bytes of `dtype`."""

    data: np.ndarray
    dtype: str


@dataclass(frozen=True)
class MediaSpan:
    """The medium's rows replace the prompt's tokens at `indices`, which ascend, with gaps. `order` shuffles them."""

    key: str
    indices: np.ndarray
    order: np.ndarray | None = None

    def rows(self, part: slice) -> slice | np.ndarray:
        """The rows for `indices[part]`."""
        return part if self.order is None else self.order[part]


@dataclass(frozen=True)
class OutputFormat:
    """What an answer may be, as an llguidance `grammar`, and how to take it apart.

    `reasoning` says whether the answer may open a thought, or begins inside one. `calls` has a tool's name under the
    text that begins a call of it. Those follow other text only if `text_before_calls`. A `wrapped` answer may also
    open with an analysis, and have tags around its content.
    """

    grammar: str | None = None
    reasoning: Literal["never", "optional", "open"] = "never"
    calls: dict[str, str] = field(default_factory=dict)
    text_before_calls: bool = False
    wrapped: bool = False


@dataclass(frozen=True)
class DraftHint:
    """Text that the answer may quote. It speeds an engine up, and changes no token. `opens` is as in `Dialect`."""

    text: str
    opens: str


@dataclass(frozen=True)
class Prompt:
    """`positions` is [axes, tokens] for M-RoPE. Without it, a token's position is its index.

    Attention is causal, except within each of `bidirectional_spans`. Prompts with the same `affinity_key` begin alike,
    and are best sent to the same replica.
    """

    token_ids: list[int]
    media: tuple[MediaSpan, ...] = ()
    positions: np.ndarray | None = None
    form: OutputFormat = OutputFormat()
    hint: DraftHint | None = None
    bidirectional_spans: tuple[range, ...] = ()
    affinity_key: str = ""


@dataclass(frozen=True)
class SamplingParams:
    """Settled decoding options. A temperature of 0 is greedy, and a `top_k` of 0 is no limit.

    `logprobs` is the number of alternatives to report. Those are taken after the grammar, and before all else here.
    """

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
    logprobs: int | None = None
    adapter: str | None = None  # only one that changes the decoder
    background: bool = False  # it gives way to all other requests
    resume_tokens: tuple[int, ...] = ()  # the answer goes on after these, which count towards `max_tokens`


@dataclass(frozen=True)
class ChatOptions:
    """Decoding options as a request gives them. The decoder settles each None from the checkpoint.

    After an interruption, `resume_tokens` has the chunks of tokens so far of each unfinished answer, by its index.
    """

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
    n: int = 1
    logprobs: int | None = None
    schema: dict[str, Any] | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    only_tool: str | None = None
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    adapter: str | None = None
    background: bool = False
    resume_tokens: dict[int, list[list[int]]] | None = None


@dataclass(frozen=True)
class TokenLogprobs:
    """The log probability of a chosen token, and the likeliest tokens with theirs, best first."""

    chosen: float
    best: list[tuple[int, float]]


@dataclass(frozen=True)
class TokenChunk:
    """An engine's new tokens. `cached_tokens` counts the prompt tokens that came from its prefix cache."""

    token_ids: list[int]
    finish_reason: FinishReason | None
    cached_tokens: int
    scores: list[TokenLogprobs] = field(default_factory=list)


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Logprob:
    token: bytes
    value: float
    best: tuple["Logprob", ...] = ()


@dataclass
class CallPiece:
    """More of the arguments of an answer's call number `index`. Only a call's first piece has its `name`."""

    index: int
    name: str | None
    arguments: str = ""


@dataclass
class Delta:
    """What some tokens add to an answer."""

    content: str = ""
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)


@dataclass(frozen=True)
class TextChunk:
    """More of answer number `choice`, and the tokens behind it. `usage` covers all answers so far."""

    choice: int
    delta: Delta
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: FinishReason | None
    usage: Usage


@dataclass(frozen=True)
class PageOptions:
    """With `ignore_eos`, each page runs to `max_tokens`, whatever it writes."""

    max_tokens: int | None = None
    ignore_eos: bool = False
    with_images: bool = False
    adapter: str | None = None
    background: bool = False
    with_page: bool = False


@dataclass(frozen=True)
class ParserOutput:
    """A parser's output for a page. `confidence` is its mean probability for the tokens outside tags.

    It is 0 for a page that has only one likely turn.
    """

    text: str
    end: ParserFinishReason
    tokens: int
    retries: int = 0
    confidence: float = 0.0
