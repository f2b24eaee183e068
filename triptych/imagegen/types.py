"""What crosses the stages of an image model. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from triptych.types import Embeddings, ImageUrl, Message

# Width, then height.
Size = tuple[int, int]
FileFormat = Literal["png", "jpeg", "webp"]
Task = Literal["generate", "edit", "inpaint"]
BotTask = Literal["image", "think", "recaption", "think_recaption"]
Tensors = dict[str, Embeddings]


@dataclass(frozen=True)
class ImageParams:
    """A request for images. The stages settle each None. Image i is drawn from `seed + i`.

    The fields from `size` on have the names of the request's parameters. The last four are for a model that reasons,
    which fills in those of the last two that it writes itself.
    """

    prompt: str
    seed: int = 0
    n: int = 1
    previews: int = 0
    format: FileFormat = "png"
    quality: int = 100
    background: bool = False  # it gives way to all other requests
    rewritten: bool = False  # another model wrote the prompt
    auto_size: bool = False  # the request named no size
    output_size: Size | None = None  # the size that was asked for, where the model generates another `size`
    task: Task = "generate"
    size: Size | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    strength: float | None = None
    negative_prompt: str | None = None
    system_prompt: str | None = None
    bot_task: BotTask | None = None
    reasoning: str | None = None
    revised_prompt: str | None = None


@dataclass(frozen=True)
class ImageInputs:
    """A request's images and mask, and in `history` the messages before its prompt."""

    images: tuple[ImageUrl, ...] = ()
    mask: ImageUrl | None = None
    history: tuple[Message, ...] = ()


@dataclass(frozen=True)
class Sources:
    """What an edit starts from: uint8 pictures, [height, width, 3], and a `mask` that is 255 where to paint."""

    pictures: tuple[np.ndarray, ...] = ()
    mask: np.ndarray | None = None


@dataclass(frozen=True)
class Latents:
    """An image's result, or with `preview` its numbered guess at that."""

    data: Embeddings
    preview: int | None = None


@dataclass(frozen=True)
class GeneratedImage:
    """The file of image number `index`, or of one of its previews. `seconds` is each stage's time so far."""

    index: int
    file: bytes
    params: ImageParams
    preview: int | None = None
    seconds: dict[str, float] = field(default_factory=dict)
