"""A model's stages in one process, with no Ray."""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from tests import tiny
from tests.pictures import saved
from triptych.devices.device import Device
from triptych.documents.source import PageSource
from triptych.engines.choice import open_engine
from triptych.engines.native.engine import NativeEngine
from triptych.settings import Limits
from triptych.stages.decoder import Decoder
from triptych.stages.encoder import Encoder
from triptych.stages.media import Media
from triptych.types import Message, Options, PageFacts, PageOptions

DEVICES = {"cpu": tiny.CPU}
if torch.cuda.is_available():
    torch.backends.cudnn.allow_tf32 = False
    DEVICES["cuda"] = Device(torch.device("cuda", 0), torch.float32, memory=4 * 2**30)
BEST_DEVICE = DEVICES.get("cuda", tiny.CPU)
# On a CPU, compiling a model takes vLLM minutes.
EAGER = {"enforce_eager": not BEST_DEVICE.is_gpu}
PAGES = PageSource(Limits(), 2)


class Pipeline:
    def __init__(self, source, device=tiny.CPU, engine="native", **settings):
        family = tiny.family(source, engine=engine, **{"dtype": "float32", **settings})
        self.model, self.media = family.model, Media(family.model, Limits(), PAGES)
        self.encoder = Encoder(family, device) if self.model.has_encoder else None
        if engine == "native":
            decoder = self.model.settings.decoder
            self.engine = NativeEngine(family.load_decoder(device), family.vocabulary, device, decoder, family.context)
        else:
            self.engine = open_engine(family, 0.25 * device.is_gpu, Path(tempfile.gettempdir()), print)
        self.decoder = Decoder(family, self.engine)

    def prepare(self, image, detail="high", adapter=None):
        return self.media.prepare(self.model.blob(saved(image), detail, adapter))

    async def stream(self, turns, count=24, **options):
        options = Options(count, **options)
        images = [part for _, parts in turns for part in parts if not isinstance(part, str)]
        prepared = {id(image): self.prepare(image, adapter=options.adapter) for image in images}
        messages = [Message(role, tuple(prepared.get(id(p), [p])[0] for p in parts)) for role, parts in turns]
        media = [prepared[id(image)] for image in images]
        embeddings = [await self.encoder.encode(pieces, medium.adapter) for medium, pieces in media]
        return self.decoder.generate(self.media.prompt(messages, options), embeddings, options)

    async def read(self, image, text="", **options):
        """As a page whose text layer is `text`."""
        medium, pieces = self.prepare(image)
        medium = replace(medium, page=PageFacts(*image.size, 150, text, turns=(0,)))
        return await self.decoder.pages.read(medium, [await self.encoder.encode(pieces)], PageOptions(**options))

    async def chunks(self, turns, count=24, **options):
        return [chunk async for chunk in await self.stream(turns, count, **options)]

    async def tokens(self, turns, count=24, **options):
        return [token for chunk in await self.chunks(turns, count, **options) for token in chunk.token_ids]
