"""The image task: a prompt and perhaps images in, image files out."""

from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import ClassVar

from triptych.chat.task import ChatTask
from triptych.errors import TriptychError
from triptych.graph.kind import TaskContext
from triptych.graph.pending import WAKE_ONLY
from triptych.imagegen.backend import ImageBackend
from triptych.imagegen.checks import validate_params
from triptych.imagegen.flow import ImageStream
from triptych.imagegen.types import ImageInputs, ImageParams
from triptych.timing import Timing
from triptych.types import ChatOptions, Message


class ImageTask:
    refusal: ClassVar[str] = "does not make images"

    def __init__(self, context: TaskContext, backend: ImageBackend) -> None:
        self._context = context
        self._backend = backend
        self.rewrite_settings = context.model.settings.rewrite

    async def run(
        self, params: ImageParams, inputs: ImageInputs, rewriter: ChatTask | None, timing: Timing
    ) -> ImageStream:
        """Closing the generator stops the work."""
        context = self._context
        params = validate_params(params, context.model, context.limits)
        calls = params.n if context.model.settings.placement == "split" else 1
        with context.pending.expect(diffusion=calls, vae=WAKE_ONLY, **{self._backend.conditioning_stage: WAKE_ONLY}):
            rewrite = partial(self._rewrite, rewriter, timing)
            async with aclosing(await self._backend.start(context, params, inputs, rewrite, timing)) as images:
                before = dict(timing.seconds)
                async for image in images:
                    for stage, seconds in image.seconds.items():
                        timing.seconds[stage] = before.get(stage, 0) + seconds
                    yield image

    async def _rewrite(self, rewriter: ChatTask | None, timing: Timing, params: ImageParams) -> ImageParams:
        """It decodes greedily, so that a seed still gives one image. An empty answer leaves the prompt as it is."""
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
        if not text:
            return params
        return replace(params, prompt=text, reply_texts={"revised_prompt": text})
