"""The drawing task: a prompt and perhaps pictures in, image files out."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from triptych.drawing.orders import FOR_REASONING, admit, refuse_given
from triptych.drawing.types import Order, Picture
from triptych.errors import BadRequest, TriptychError, unsupported
from triptych.media.fetch import Fetcher
from triptych.tasks.chat import Chat, for_each
from triptych.timing import Timing
from triptych.types import ImageUrl, Message, Options

MOST_REFERENCES = 3


class Drawer(Protocol):
    """An image model's stages, as the task sees them. What the media stage gives is only passed on."""

    async def fit(self, order: Order, images: list[ImageUrl], mask: ImageUrl | None) -> tuple[Order, Any]:
        """For a pipeline. Each `url` is the file itself."""

    async def script(self, order: Order, messages: list[Message]) -> tuple[Order, Any]:
        """For a model with a decoder."""

    def draw(self, order: Order, given: Any, embeddings: list[Any]) -> AsyncGenerator[Picture, None]: ...


@dataclass(frozen=True)
class Brief:
    """What a request has beside its order. `history` is the turns before its prompt."""

    images: tuple[ImageUrl, ...] = ()
    mask: ImageUrl | None = None
    history: tuple[Message, ...] = ()


@dataclass(frozen=True)
class Draw:
    chat: Chat
    drawer: Drawer

    async def run(
        self, order: Order, brief: Brief, rewriter: Chat | None, timing: Timing
    ) -> AsyncGenerator[Picture, None]:
        """Closing the generator stops the work."""
        order = admit(order, self.chat.model, self.chat.limits)
        # The small stages need only be awake. Counted whole, they would seem to have every image in progress queued.
        first = {"decoder" if self.chat.model.has_decoder else "encoder": 0.01}
        calls = order.n if self.chat.model.settings.placement == "split" else 1
        with self.chat.expected(**first, diffusion=calls, vae=0.01):
            async with aclosing(self._run(order, brief, rewriter, timing)) as pictures:
                async for picture in pictures:
                    yield picture

    async def _run(
        self, order: Order, brief: Brief, rewriter: Chat | None, timing: Timing
    ) -> AsyncGenerator[Picture, None]:
        embeddings = list[object]()
        if self.chat.model.has_decoder:
            _check_conversation(order, brief)
            order = await self._rewritten(order, rewriter, timing)
            messages = [*brief.history, Message("user", (*brief.images, order.prompt))]
            to_script = partial(self.drawer.script, order)
            (order, given), embeddings = await self.chat.encode(messages, None, to_script, timing)
        else:
            with timing.stage("media"):
                order, given = await self._fit(order, brief)
            order = await self._rewritten(order, rewriter, timing)
        before = dict(timing.seconds)
        async with aclosing(self.drawer.draw(order, given, embeddings)) as pictures:
            async for picture in pictures:
                timing.seconds.update({stage: before.get(stage, 0) + each for stage, each in picture.seconds.items()})
                yield picture

    async def _fit(self, order: Order, brief: Brief) -> tuple[Order, Any]:
        refuse_given(order, *FOR_REASONING)
        if brief.history:
            raise unsupported("messages")
        fetcher = Fetcher(self.chat.limits)

        async def fetch(image: ImageUrl) -> ImageUrl:
            return replace(image, url=await fetcher.fetch(image.url)) if isinstance(image.url, str) else image

        files = await for_each(fetch, [*brief.images, *filter(None, [brief.mask])])
        return await self.drawer.fit(order, files[: len(brief.images)], files[-1] if brief.mask else None)

    async def _rewritten(self, order: Order, rewriter: Chat | None, timing: Timing) -> Order:
        """Greedily, so that a seed still names one image. An empty answer leaves the prompt as it is."""
        if not (rewriter and (rewrite := self.chat.model.settings.rewrite)):
            return order
        # In one turn, because not every chat template has a system role.
        messages = [Message("user", (f"{rewrite.instruction}\n\nRequest: {order.prompt}",))]
        try:
            with timing.stage("rewrite"):
                async with aclosing(rewriter.run(messages, Options(rewrite.max_tokens, 0.0), Timing())) as chunks:
                    text = "".join([chunk.delta.content async for chunk in chunks]).strip()
        except TriptychError as error:
            raise type(error)(f"'{rewrite.model}' could not rewrite the prompt: {error}", error.code) from None
        return replace(order, prompt=text or order.prompt, rewritten=bool(text))


def _check_conversation(order: Order, brief: Brief) -> None:
    refuse_given(order, "negative_prompt", "strength")
    if brief.mask:
        raise unsupported("mask", "this model takes no mask; say in the prompt what to change")
    count = len(brief.images) + sum(not isinstance(part, str) for message in brief.history for part in message.parts)
    if count > MOST_REFERENCES:
        cause = f"The request has {count} images, but this model takes at most {MOST_REFERENCES}."
        raise BadRequest(cause, "too_many_images", "image")
    for message in brief.history:
        if message.role == "tool" or "tool_calls" in message.extras:
            raise unsupported("messages", "this model has no tools")
        for part in message.parts:
            if not isinstance(part, str | ImageUrl):
                raise unsupported("messages", "earlier turns may have only text and images")
