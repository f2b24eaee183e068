"""An image model's stages in one process, with no Ray, and on the GPU if there is one."""

import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.pictures import saved
from tests.pipeline import BEST_DEVICE, PAGES, _Stages
from triptych.chat.processor import MediaProcessor
from triptych.chat.task import ChatTask
from triptych.imagegen.opening import open_planner, open_stages
from triptych.imagegen.studio import Studio
from triptych.imagegen.task import ImageInputs, ImageTask
from triptych.imagegen.types import ImageParams
from triptych.models.model import Model
from triptych.runtime.devices.ranks import Ranks
from triptych.settings import Limits, ModelSettings
from triptych.timing import Timing
from triptych.types import ImageUrl


class Local:
    """With `placement: split`, each stage has its own weights, as in a replica of its own."""

    def __init__(self, source, limits=None, **settings):
        self.model = Model.resolve("tiny", ModelSettings(source=str(source), **{"dtype": "float32", **settings}))
        limits, self.stages, share = limits or Limits(), {}, 0.5 * BEST_DEVICE.is_gpu
        for names in self.model.stage_groups:
            self.stages |= open_stages(self.model, names, share, Path(tempfile.gettempdir()), Ranks())[0]
        self.planner, chat_stages = open_planner(self.model, limits), None
        self.draw = (Studio(self.stages, 8) if len(self.stages) > 1 else self.stages["diffusion"]).draw
        if self.model.has_decoder:
            self.media = MediaProcessor(self.model, limits, PAGES)
            self.encoder, self.decoder = self.stages["encoder"], self.stages["decoder"]
            chat_stages = _Stages(self)
        self.chat = ChatTask(self.model, chat_stages, limits)

    async def fit(self, *arguments):
        return self.planner.fit(*arguments)

    async def script(self, *arguments):
        return self.planner.script(*arguments)

    def stream(self, prompt, images=(), mask=None, history=(), **params):
        inputs = ImageInputs(tuple(map(upload, images)), mask and upload(mask, "mask"), tuple(history))
        return ImageTask(self.chat, self).run(ImageParams(prompt, **params), inputs, None, Timing())

    async def pictures(self, *arguments, **options):
        return [picture async for picture in self.stream(*arguments, **options)]

    async def image(self, *arguments, **options):
        return opened((await self.pictures(*arguments, **options))[-1].file)

    def counts(self, stage="diffusion"):
        return self.stages[stage].stats()


def upload(image, param="image"):
    return ImageUrl(image if isinstance(image, bytes) else saved(image), "high", param)


def opened(file):
    return Image.open(io.BytesIO(file))


def distance(one, other):
    """The mean difference of two images, of 255."""
    assert one.size == other.size
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()
