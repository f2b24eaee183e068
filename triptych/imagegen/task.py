"""The image task: a prompt and perhaps images in, image files out."""

from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import ClassVar

from triptych.chat.task import ChatTask
from triptych.errors import TriptychError
from triptych.graph.kind import TaskContext
from triptych.imagegen.backend import ImageBackend
from triptych.imagegen.checks import admit
from triptych.imagegen.flow import Images
from triptych.imagegen.types import ImageInputs, ImageParams
from triptych.timing import Timing
from triptych.types import ChatOptions, Message

# As a pending call, this wakes a small stage. Counted whole, it would seem to have every running image queued.
_WAKE_ONLY = 0.01


class ImageTask:
    refusal: ClassVar[str] = "does not make images"

    def __init__(self, context: TaskContext, backend: ImageBackend) -> None:
        self._context = context
        self._backend = backend
        self.rewrite_settings = context.model.settings.rewrite

    async def run(self, params: ImageParams, inputs: ImageInputs, rewriter: ChatTask | None, timing: Timing) -> Images:
        """Closing the generator stops the work."""
        context = self._context
        params = admit(params, context.model, context.limits)
        calls = params.n if context.model.settings.placement == "split" else 1
        with context.pending.expect(diffusion=calls, vae=_WAKE_ONLY, **{self._backend.conditioning_stage: _WAKE_ONLY}):
            rewrite = partial(self._rewrite, rewriter, timing)
            async with aclosing(await self._backend.start(context, params, inputs, rewrite, timing)) as images:
                before = dict(timing.seconds)
                async for image in images:
                    timing.seconds.update({stage: before.get(stage, 0) + s for stage, s in image.seconds.items()})
                    yield image

    async def _rewrite(self, rewriter: ChatTask | None, timing: Timing, params: ImageParams) -> ImageParams:
        """It decodes greedily, so that a seed still names one image. An empty answer leaves the prompt as it is."""
        settings = self.rewrite_settings
        if not (rewriter and settings):
            return params
        # One user message holds it all, because not every chat template has a system role.
        messages = [Message("user", (f"{settings.instruction}\n\nRequest: {params.prompt}",))]
        options = ChatOptions(settings.max_tokens, temperature=0.0)
        try:
            with timing.stage("rewrite"):
                async with aclosing(rewriter.run(messages, options, Timing())) as chunks:
                    text = "".join([chunk.delta.content async for chunk in chunks]).strip()
        except TriptychError as error:
            raise type(error)(f"'{settings.model}' could not rewrite the prompt: {error}", error.code) from None
        return replace(params, prompt=text or params.prompt, rewritten=bool(text))
