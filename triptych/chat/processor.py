"""What the `media` stage does for a chat model: files become pixels, and messages become token ids.

It leaves all that depends on the model to the family's `Processor`.
"""

from contextlib import suppress
from functools import partial

from PIL.Image import Image

from triptych.chat.file_processor import FileProcessor
from triptych.chat.prompts import PromptBuilder
from triptych.errors import BadRequest, context_exceeded
from triptych.media.images import decode_image, upright_size
from triptych.media.pages.source import PageSource
from triptych.media.recording import Recording
from triptych.media.video import Video
from triptych.models.family import Family
from triptych.models.model import Model
from triptych.models.multimodal import MultimodalProcessor, Prepared, SupportsAudio, SupportsVideo
from triptych.settings import Limits
from triptych.types import (
    ChatOptions,
    ClipRef,
    MediaSource,
    Message,
    Prompt,
    RawPrompt,
    Sizing,
)


class MediaProcessor(FileProcessor):
    def __init__(self, model: Model, limits: Limits, pages: PageSource) -> None:
        self._processor = Family(model).processor
        self._processor.load_preprocessing()
        self._prompts = PromptBuilder(self._processor)
        super().__init__(model, limits, pages, self._processor.dialect)

    def check_context(self, sources: list[MediaSource]) -> int:
        assert isinstance(self._processor, MultimodalProcessor)
        tokens = 0
        for source in sources:
            # A damaged image is refused as it is decoded, with its place in the request.
            with suppress(BadRequest):
                if isinstance(source.data, bytes):
                    width, height = upright_size(source.data, self._limits.max_pixels)
                    tokens += self._processor.image_tokens(width, height, source.detail)
        if tokens > self._processor.context:
            raise context_exceeded(f"over {tokens}", self._processor.context)
        return self._processor.context

    def decode(self, data: bytes, detail: Sizing) -> Image:
        if self._model.settings.jpeg_decoding == "full":
            return super().decode(data, detail)
        assert isinstance(self._processor, MultimodalProcessor)
        resized_size = partial(self._processor.resized_size, detail=detail)
        return decode_image(data, self._limits.max_pixels, resized_size=resized_size)

    def prepare_image(self, source: MediaSource, image: Image, detail: Sizing) -> Prepared:
        assert isinstance(self._processor, MultimodalProcessor)
        return self._processor.prepare(source.key, image, detail)

    def prepare_clip(self, source: MediaSource, clip: ClipRef, recording: Recording) -> Prepared:
        if clip.options.kind == "audio":
            assert isinstance(self._processor, SupportsAudio)
            return self._processor.prepare_audio(source.key, recording)
        assert isinstance(self._processor, SupportsVideo)
        return self._processor.prepare_video(source.key, Video(recording), clip.options, source.detail)

    def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        return self._prompts.build(messages, options)

    def raw_prompt(self, given: RawPrompt, options: ChatOptions) -> Prompt:
        return self._prompts.build_raw(given, options)

    def detokenize(self, token_ids: list[int]) -> str:
        return self._prompts.detokenize(token_ids)
