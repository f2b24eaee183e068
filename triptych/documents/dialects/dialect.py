"""What a parser is asked, and how its answers are read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from PIL import Image

from triptych.documents.dialects.images import unchanged
from triptych.documents.layout_model.regions import Detection, Region
from triptych.text.dialect import BaseDialect
from triptych.text.page import Block
from triptych.types import ChatOptions, ImageUrl, Message, Verbatim

Size = tuple[int, int]


@dataclass(frozen=True)
class Request:
    """A chat request about one image. Each of `attempts` is tried in turn, until an answer does not loop."""

    prompt: str
    attempts: tuple[ChatOptions, ...]
    resize: Callable[[Image.Image], Image.Image] = unchanged
    system: str = ""
    text_first: bool = False
    # An answer that runs out of tokens is tried again too.
    retries_truncated: bool = False
    # A chat model's reasoning is left out. A trained parser has none, even if its template opens <think>.
    may_reason: bool = False

    def messages(self, image: bytes) -> list[Message]:
        # The prompt is the vendor's or the operator's, and may hold the model's control tokens.
        text = [Verbatim(self.prompt)] if self.prompt else []
        picture = ImageUrl(image, "high", "")
        user = Message("user", (*text, picture) if self.text_first else (picture, *text))
        return [Message("system", (self.system,)), user] if self.system else [user]


@dataclass(frozen=True, kw_only=True)
class ChatDialect(BaseDialect):
    name: str
    # It takes the place of the checkpoint's, unless the config has one.
    chat_template: str | None = None
    # Why no page can be parsed, if its vendor's prompt is missing. The model still chats.
    fault: str = ""


@dataclass(frozen=True, kw_only=True)
class PageDialect(ChatDialect):
    """The model reads a whole page in one answer."""

    request: Request
    # It gets the answer, and the size of the image that the model saw.
    read: Callable[[str, Size], list[Block]]
    # A whole page whose shorter side has fewer pixels is enlarged first.
    min_side: int = 0
    # Reads from an answer how the model wants the page rotated, or None if the answer is malformed.
    rotation_correction: Callable[[str], int | None] | None = None


@dataclass(frozen=True)
class LayoutPass:
    """A first request, in which the parser itself finds a page's regions."""

    request: Request
    read: Callable[[str], list[Region]]


@dataclass(frozen=True, kw_only=True)
class RegionDialect(ChatDialect):
    """The model reads each of a page's regions by itself. One of `layout_pass` and `select` finds them."""

    # For "text", "table" and "formula".
    requests: Mapping[str, Request]
    layout_pass: LayoutPass | None = None
    # Chooses among the detections of the `layout` stage, on a page of this size.
    select: Callable[[Sequence[Detection], Size], list[Region]] | None = None

    def request_for(self, region: Region) -> Request | None:
        if region.label == "picture":
            return None
        return self.requests.get(region.label, self.requests["text"])
