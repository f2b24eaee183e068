"""The caption job: the chat task's steps, for one image or video in each row, or for its text alone."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import pyarrow as pa

from triptych.chat.calls import ChatMedia
from triptych.chat.task import ChatTask, MediaPart
from triptych.errors import BadRequest, JobError
from triptych.graph.calls import Call
from triptych.graph.kind import TaskContext
from triptych.graph.media_stage import MEDIA
from triptych.jobs import templates
from triptych.jobs.items import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Item, suffix
from triptych.jobs.job import Job, Step, TextFiles
from triptych.jobs.work import Work
from triptych.types import ChatOptions, ClipOptions, ClipRef, ClipUrl, Detail, Document, ImageUrl, MediaSource, Message


@dataclass(frozen=True)
class CheckFile(Call[ChatMedia, BadRequest | None]):
    """Returns the reason why a file's header rules it out, if it does."""

    stage = MEDIA
    data: bytes | ClipRef

    async def run(self, media: ChatMedia) -> BadRequest | None:
        try:
            await media.threads.run(lambda: media.processor.check(MediaSource("", self.data, "auto")))
        except BadRequest as error:
            return error
        return None


@dataclass(frozen=True)
class CaptionJob(Job):
    name = "caption"
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    columns: ClassVar = {"caption": pa.string(), "finish_reason": pa.string()}
    text_files = TextFiles("caption", "txt", ".txt")
    takes_prompts = True
    former_settings: ClassVar = {"templates": False}

    prompt: str | None
    detail: Detail
    schema: dict[str, Any] | None
    max_tokens: int
    # A folder that was begun before prompts were templates goes on with its prompt as it is.
    has_templates: bool = True
    # The model is that of a running Triptych server.
    is_served: bool = False

    @property
    def used_columns(self) -> Sequence[str]:
        return templates.placeholders(self.prompt or "") if self.has_templates else ()

    @property
    def steps(self) -> Mapping[str, Step]:
        return {"encoder": self.encode, "decoder": self.generate}

    @property
    def settings(self) -> dict[str, Any]:
        settings = super().settings | {
            "prompt": self.prompt,
            "detail": self.detail,
            "schema": self.schema,
            "max_tokens": self.max_tokens,
            "max_video_frames": self.limits.max_video_frames,
            "video_positions": self.kind.model.settings.video_positions,
        }
        return settings | {"templates": True} if self.used_columns else settings

    def check_item(self, item: Item) -> None:
        if item.source and not item.fault and not self.kind.capabilities["vision"]:
            raise JobError(f"model '{self.kind.model.name}' reads only text, and the inputs have {item.source[:200]}")

    async def check(self, context: TaskContext) -> None:
        await ChatTask(context).preprocess([Message("user", (self.prompt or "Describe it.",))], self._options)

    async def preprocess(self, context: TaskContext, work: Work, data: bytes) -> Work:
        item: Item = work.payload
        parts = [await self._image_or_video(context, item, data)] if item.source or item.data is not None else []
        modality = "video" if any(isinstance(part, ClipUrl) for part in parts) else "image"
        text = item.prompt or templates.fill(self.prompt or f"Describe this {modality}.", item.columns)
        prompt, media = await ChatTask(context).preprocess([Message("user", (*parts, text))], self._options)
        work = replace(work, payload=(prompt, media))
        # Without an encoder stage, `encode` only hands on the files, and no other actor would run it.
        return work if context.model.has_encoder else await self.encode(context, work)

    async def encode(self, context: TaskContext, work: Work) -> Work:
        prompt, media = work.payload
        return replace(work, payload=(prompt, await ChatTask(context).encode(media)))

    async def generate(self, context: TaskContext, work: Work) -> Work:
        prompt, embeddings = work.payload
        caption = ""
        async with aclosing(ChatTask(context).generate(prompt, embeddings, self._options)) as chunks:
            async for chunk in chunks:
                caption += chunk.delta.content
        return work.finished(caption=caption.strip(), finish_reason=chunk.finish_reason)

    @property
    def _options(self) -> ChatOptions:
        if self.kind.model.settings.is_remote:
            # Not every server takes a seed. In the background, a request waits longer for a server that is busy.
            return ChatOptions(self.max_tokens, seed=0 if self.is_served else None, schema=self.schema, background=True)
        return ChatOptions(self.max_tokens, seed=0, schema=self.schema, adapter=self.adapter)

    async def _image_or_video(self, context: TaskContext, item: Item, data: bytes) -> MediaPart:
        """The content decides. If the file is neither, its suffix decides which of the two errors is reported."""
        image_error = await context.client.call(CheckFile(data))
        if not image_error:
            return ImageUrl(data, self.detail, param="")
        is_bad_image = image_error.code != "invalid_image"  # It is an image, but too large, for instance.
        options = ClipOptions("video")
        video_error = await context.client.call(CheckFile(ClipRef(Document("", len(data), data), options)))
        if video_error:
            is_bad_video = suffix(item.source) in VIDEO_SUFFIXES or video_error.code != "invalid_video"
            raise video_error if is_bad_video and not is_bad_image else image_error
        if is_bad_image or "video" not in context.model.family_spec.modalities:
            raise BadRequest(f"model '{context.model.name}' reads no video.")
        return ClipUrl(data, self.detail, options, param="")
