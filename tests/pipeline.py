"""A model's stages in one process, with no Ray."""

import asyncio
import tempfile
import threading
from copy import copy
from dataclasses import replace
from pathlib import Path

import torch

from tests import tiny
from tests.clips import Clip
from tests.pictures import data_url, saved
from triptych.chat.decoder import Decoder
from triptych.chat.encoder import Encoder
from triptych.chat.processor import MediaProcessor
from triptych.chat.task import ChatTask
from triptych.documents.calls import ReadPage
from triptych.documents.types import PageOptions
from triptych.engines.choice import media_layout, open_engine
from triptych.engines.native.engine import NativeEngine
from triptych.graph.calls import Ref
from triptych.graph.client import LocalBackend, StageClient
from triptych.graph.kind import TaskContext
from triptych.graph.media_stage import MediaStage, MediaThreads
from triptych.media.pages.source import PageSource
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import to_tensor
from triptych.settings import Limits
from triptych.timing import Timing
from triptych.types import (
    ChatOptions,
    ClipOptions,
    ClipRef,
    ClipUrl,
    Document,
    ImageUrl,
    Message,
    PageInfo,
)

DEVICES = {"cpu": tiny.CPU}
if torch.cuda.is_available():
    torch.backends.cudnn.allow_tf32 = False
    DEVICES["cuda"] = Device(torch.device("cuda", 0), torch.float32, memory=4 * 2**30)
BEST_DEVICE = DEVICES.get("cuda", tiny.CPU)
# On a CPU, compiling a model takes vLLM minutes.
EAGER = {"enforce_eager": not BEST_DEVICE.is_gpu}
NATIVE_ENGINES = []
PAGES = PageSource(Limits(), 2)
THREADS = MediaThreads(1)


class Pipeline:
    def __init__(self, source, device=tiny.CPU, engine="native", **settings):
        family = tiny.family(source, engine=engine, **{"dtype": "float32", **settings})
        self.model, self.media = family.model, MediaProcessor(family.model, Limits(), PAGES)
        self.encoder = Encoder(family, device) if self.model.has_encoder else None
        if engine == "native":
            decoder = self.model.settings.decoder
            decoder = decoder.model_copy(update={"kv_cache_tokens": decoder.kv_cache_tokens or 16_384})
            self.engine = NativeEngine(
                family.native_decoder.load(device),
                family.processor.vocabulary,
                device,
                decoder,
                family.processor.context,
                media_layout(family),
            )
            NATIVE_ENGINES.append(self.engine)
        else:
            self.engine = open_engine(family, 0.1 * device.is_gpu, Path(tempfile.gettempdir()), print)
        self.decoder = Decoder(family.processor, self.engine)

    def prepare(self, part, detail="high", adapter=None):
        """`part` is a Pillow image or a `Clip`."""
        if not isinstance(part, Clip):
            return self.media.prepare(self.model.media_source(saved(part), detail, adapter))
        clip = ClipRef(Document(str(id(part)), 0, part.data), ClipOptions(part.kind, **part.options))
        return self.media.prepare(self.model.media_source(clip, detail, adapter))

    async def rows(self, part, detail="high", adapter=None):
        media_info, pieces = self.prepare(part, detail, adapter)
        return to_tensor(await self.encoder.encode(pieces, media_info.adapter))

    def stages(self):
        """A copy of the decoder, so that a test can replace its parts."""
        return {"media": MediaStage(self.media, THREADS), "encoder": self.encoder, "decoder": copy(self.decoder)}

    async def stream(self, turns, count=24, wrap=lambda stages: StageClient(LocalBackend(stages)), **options):
        """Through the chat task. A part is text, a Pillow image or a `Clip`. `wrap` makes a client for the stages."""
        messages = [Message(role, tuple(map(_part, parts))) for role, parts in turns]
        task = ChatTask(TaskContext(self.model, wrap(self.stages()), Limits()))
        return task.run(messages, ChatOptions(count, **options), Timing())

    async def read(self, image, text="", **options):
        """As a page whose text layer is `text`."""
        media_info, pieces = self.prepare(image)
        media_info = replace(media_info, page=PageInfo(*image.size, 150, text, rotations=(0,)))
        return await ReadPage(media_info, Ref(await self.encoder.encode(pieces)), PageOptions(**options)).run(
            self.decoder
        )

    async def chunks(self, turns, count=24, **options):
        return [chunk async for chunk in await self.stream(turns, count, **options)]

    async def tokens(self, turns, count=24, **options):
        return [token for chunk in await self.chunks(turns, count, **options) for token in chunk.token_ids]

    async def together(self, requests):
        """Awaits coroutines that each make one request. The native engine gets them in order, before its next step.

        With `asyncio.gather` alone, a fast engine may finish one request before the next arrives, and pre-empt nothing.
        """
        if not isinstance(self.engine, NativeEngine):
            return await asyncio.gather(*requests)
        inbox = self.engine._inbox
        held = self.engine._inbox = _HeldInbox(inbox)
        tasks = []
        try:
            for request in requests:
                tasks.append(asyncio.ensure_future(request))
                while len(held.messages) < len(tasks) and not tasks[-1].done():  # noqa: ASYNC110
                    await asyncio.sleep(0.001)
        finally:
            held.release()
            self.engine._inbox = inbox
        return await asyncio.gather(*tasks)


class _HeldInbox:
    """Keeps new messages from the engine, and then gives it all of them between two of its steps."""

    def __init__(self, inbox):
        self.messages = []
        self.put = self.messages.append
        self.get = inbox.get
        self._inbox = inbox
        self._releasing = threading.Lock()

    def empty(self):
        with self._releasing:
            return self._inbox.empty()

    def release(self):
        with self._releasing:
            for message in self.messages:
                self._inbox.put(message)


def _part(value):
    if isinstance(value, str):
        return value
    if isinstance(value, Clip):
        return ClipUrl(data_url(value.data), "high", ClipOptions(value.kind, **value.options), "clip")
    return ImageUrl(data_url(saved(value)), "high", "image")
