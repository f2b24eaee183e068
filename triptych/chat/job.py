"""The chat task's steps for one medium, in the order in which a job's stages run them."""

from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from triptych.errors import BadRequest
from triptych.jobs.items import VIDEOS, Item, suffix
from triptych.jobs.work import Work
from triptych.models.model import Model
from triptych.types import ChatOptions, ClipOptions, ClipRef, Detail, Document, MediaSource, Message

if TYPE_CHECKING:
    from triptych.chat.decoder import Decoder
    from triptych.chat.encoder import Encoder
    from triptych.chat.processor import MediaProcessor


@dataclass(frozen=True)
class Captioning:
    model: Model
    prompt: str | None
    detail: Detail
    options: ChatOptions

    def check(self, media: "MediaProcessor") -> None:
        """Refuses what would fail every row."""
        media.prompt([Message("user", (self.prompt or "Describe it.",))], self.options)

    def prepare(self, media: "MediaProcessor", work: Work, data: bytes) -> Work:
        item: Item = work.payload
        media_info, pieces = media.prepare(self._blob(media, item, data))
        words = item.prompt or self.prompt or f"Describe this {media_info.kind}."
        prompt = media.prompt([Message("user", (media_info, words))], self.options)
        return replace(work, payload=(prompt, media_info.adapter, pieces))

    async def encode(self, encoder: "Encoder", work: Work) -> Work:
        prompt, adapter, pieces = work.payload
        return replace(work, payload=(prompt, await encoder.encode(pieces, adapter)))

    async def decode(self, decoder: "Decoder", work: Work) -> Work:
        (prompt, embeddings), text = work.payload, ""
        async with aclosing(decoder.generate(prompt, [embeddings], self.options)) as chunks:
            async for chunk in chunks:
                text += chunk.delta.content
        return work.finished(caption=text.strip(), finish_reason=chunk.finish_reason)

    def _blob(self, media: "MediaProcessor", item: Item, data: bytes) -> MediaSource:
        """An image or a video, by its content. If it is neither, its name says which fault to report."""
        image = self.model.media_source(data, self.detail, self.options.adapter)
        try:
            media.check(image)
            return image
        except BadRequest as no_image:
            clip = ClipRef(Document(image.key, len(data), data), ClipOptions("video"))
            video = self.model.media_source(clip, self.detail, self.options.adapter)
            try:
                media.check(video)
            except BadRequest as no_video:
                is_video = suffix(item.source) in VIDEOS or no_video.code != "invalid_video"
                raise (no_video if is_video and no_image.code == "invalid_image" else no_image) from None
            if "video" not in self.model.family_spec.modalities or no_image.code != "invalid_image":
                raise BadRequest(f"model '{self.model.name}' reads no video.") from None
            return video
