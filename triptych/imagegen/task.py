"""The drawing task: a prompt and perhaps pictures in, image files out."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from triptych.chat.task import ChatTask, for_each
from triptych.errors import BadRequest, TriptychError, unsupported
from triptych.imagegen.checks import FOR_REASONING, admit, refuse_given
from triptych.imagegen.types import GeneratedImage, ImageParams
from triptych.media.fetch import Fetcher
from triptych.timing import Timing
from triptych.types import ChatOptions, ImageUrl, Message

MOST_REFERENCES = 3


class Drawer(Protocol):
    """An image model's stages, as the task sees them. What the media stage gives is only passed on."""

    async def fit(self, params: ImageParams, images: list[ImageUrl], mask: ImageUrl | None) -> tuple[ImageParams, Any]:
        """For a pipeline. Each `url` is the file itself."""

    async def script(self, params: ImageParams, messages: list[Message]) -> tuple[ImageParams, Any]:
        """For a model with a decoder."""

    def draw(self, params: ImageParams, given: Any, embeddings: list[Any]) -> AsyncGenerator[GeneratedImage, None]: ...


@dataclass(frozen=True)
class ImageInputs:
    """What a request has beside its order. `history` is the turns before its prompt."""

    images: tuple[ImageUrl, ...] = ()
    mask: ImageUrl | None = None
    history: tuple[Message, ...] = ()


@dataclass(frozen=True)
class ImageTask:
    chat: ChatTask
    drawer: Drawer

    async def run(
        self, params: ImageParams, inputs: ImageInputs, rewriter: ChatTask | None, timing: Timing
    ) -> AsyncGenerator[GeneratedImage, None]:
        """Closing the generator stops the work."""
        params = admit(params, self.chat.model, self.chat.limits)
        # The small stages need only be awake. Counted whole, they would seem to have every image in progress queued.
        first = {"decoder" if self.chat.model.has_decoder else "encoder": 0.01}
        calls = params.n if self.chat.model.settings.placement == "split" else 1
        with self.chat.expected(**first, diffusion=calls, vae=0.01):
            async with aclosing(self._run(params, inputs, rewriter, timing)) as pictures:
                async for picture in pictures:
                    yield picture

    async def _run(
        self, params: ImageParams, inputs: ImageInputs, rewriter: ChatTask | None, timing: Timing
    ) -> AsyncGenerator[GeneratedImage, None]:
        embeddings = list[object]()
        if self.chat.model.has_decoder:
            _check_conversation(params, inputs)
            params = await self._rewritten(params, rewriter, timing)
            messages = [*inputs.history, Message("user", (*inputs.images, params.prompt))]
            to_script = partial(self.drawer.script, params)
            (params, given), embeddings = await self.chat.encode(messages, None, to_script, timing)
        else:
            with timing.stage("media"):
                params, given = await self._fit(params, inputs)
            params = await self._rewritten(params, rewriter, timing)
        before = dict(timing.seconds)
        async with aclosing(self.drawer.draw(params, given, embeddings)) as pictures:
            async for picture in pictures:
                timing.seconds.update({stage: before.get(stage, 0) + each for stage, each in picture.seconds.items()})
                yield picture

    async def _fit(self, params: ImageParams, inputs: ImageInputs) -> tuple[ImageParams, Any]:
        refuse_given(params, *FOR_REASONING)
        if inputs.history:
            raise unsupported("messages")
        fetcher = Fetcher(self.chat.limits)

        async def fetch(image: ImageUrl) -> ImageUrl:
            return replace(image, url=await fetcher.fetch(image.url)) if isinstance(image.url, str) else image

        files = await for_each(fetch, [*inputs.images, *filter(None, [inputs.mask])])
        return await self.drawer.fit(params, files[: len(inputs.images)], files[-1] if inputs.mask else None)

    async def _rewritten(self, params: ImageParams, rewriter: ChatTask | None, timing: Timing) -> ImageParams:
        """Greedily, so that a seed still names one image. An empty answer leaves the prompt as it is."""
        if not (rewriter and (rewrite := self.chat.model.settings.rewrite)):
            return params
        # In one turn, because not every chat template has a system role.
        messages = [Message("user", (f"{rewrite.instruction}\n\nRequest: {params.prompt}",))]
        try:
            with timing.stage("rewrite"):
                async with aclosing(rewriter.run(messages, ChatOptions(rewrite.max_tokens, 0.0), Timing())) as chunks:
                    text = "".join([chunk.delta.content async for chunk in chunks]).strip()
        except TriptychError as error:
            raise type(error)(f"'{rewrite.model}' could not rewrite the prompt: {error}", error.code) from None
        return replace(params, prompt=text or params.prompt, rewritten=bool(text))


def _check_conversation(params: ImageParams, inputs: ImageInputs) -> None:
    refuse_given(params, "negative_prompt", "strength")
    if inputs.mask:
        raise unsupported("mask", "this model takes no mask; say in the prompt what to change")
    count = len(inputs.images) + sum(not isinstance(part, str) for message in inputs.history for part in message.parts)
    if count > MOST_REFERENCES:
        cause = f"The request has {count} images, but this model takes at most {MOST_REFERENCES}."
        raise BadRequest(cause, "too_many_images", "image")
    for message in inputs.history:
        if message.role == "tool" or "tool_calls" in message.extras:
            raise unsupported("messages", "this model has no tools")
        for part in message.parts:
            if not isinstance(part, str | ImageUrl):
                raise unsupported("messages", "earlier turns may have only text and images")
