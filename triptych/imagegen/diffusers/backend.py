"""diffusers pipelines. The architectures that we know run in stages, and any other runs whole."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from triptych.chat.media import for_each_part
from triptych.errors import unsupported
from triptych.graph.calls import Ref, StoredCall, StreamCall
from triptych.graph.kind import Stage, TaskContext
from triptych.graph.media_stage import MEDIA, MediaStage
from triptych.imagegen.backend import ImageBackend, Rewrite
from triptych.imagegen.calls import Condition
from triptych.imagegen.checks import refuse_if_set
from triptych.imagegen.diffusers.architectures import runs_in_stages
from triptych.imagegen.diffusers.preprocessor import ImagePreprocessor
from triptych.imagegen.flow import ImageStream, generate_images
from triptych.imagegen.types import GeneratedImage, ImageInputs, ImageParams, SourceImages, Tensors
from triptych.media.fetch import Fetcher
from triptych.models.model import Model
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import Limits, ModelSettings
from triptych.timing import Timing
from triptych.types import ImageUrl

if TYPE_CHECKING:
    from triptych.imagegen.diffusers.text_encoder import TextEncoder
    from triptych.imagegen.diffusers.whole import WholePipeline
    from triptych.media.pages.source import PageSource
    from triptych.runtime.devices.device import Device
    from triptych.runtime.devices.ranks import Ranks


@dataclass(frozen=True)
class PreprocessImages(StoredCall[MediaStage[ImagePreprocessor], ImageParams, SourceImages]):
    """Chooses the output's size, and resizes an edit's images to it. Each `url` is the file's bytes."""

    stage = MEDIA
    params: ImageParams
    images: list[ImageUrl]
    mask: ImageUrl | None

    async def run(self, media: MediaStage[ImagePreprocessor]) -> tuple[ImageParams, SourceImages]:
        work = partial(media.processor.preprocess, self.params, self.images, self.mask)
        return await media.threads.run(work, "images" if self.images else "quick")


@dataclass(frozen=True)
class EncodePrompt(Condition["TextEncoder", Tensors]):
    stage = "encoder"

    async def run(self, encoder: "TextEncoder") -> tuple[ImageParams, Tensors]:
        return self.params, await encoder.encode(self.params)


@dataclass(frozen=True)
class RunPipeline(StreamCall["WholePipeline", GeneratedImage]):
    stage = "diffusion"
    params: ImageParams
    sources: Ref[SourceImages]

    async def replies(self, pipeline: "WholePipeline") -> ImageStream:
        async with aclosing(pipeline.generate(self.params, await self.sources.get())) as images:
            async for image in images:
                yield image


class DiffusersBackend(ImageBackend):
    conditioning_stage = "encoder"
    unused_keys = ("weights", "engine", "decoder.", "diffusion.tensor_parallel")

    def accepts(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.config_file == "model_index.json"

    def runs_together(self, checkpoint: Checkpoint, settings: ModelSettings) -> bool:
        return settings.placement == "together" or not runs_in_stages(checkpoint, settings)

    def stages(self, model: Model) -> tuple[str, ...]:
        return ("encoder", "vae", "diffusion") if runs_in_stages(model.checkpoint, model.settings) else ("diffusion",)

    def load_stages(
        self, model: Model, names: tuple[str, ...], claim: Callable[[str], "Device"], ranks: "Ranks"
    ) -> dict[str, Stage]:
        from triptych.imagegen.diffusers.stages import load_stage

        return {name: load_stage(model, name, claim(name)) for name in names}

    def load_processor(self, model: Model, limits: Limits, pages: "PageSource") -> ImagePreprocessor:
        return ImagePreprocessor(model, limits)

    def download(self, model: Model) -> Path:
        from triptych.imagegen.diffusers.loading import download

        return download(model)

    async def start(
        self, context: TaskContext, params: ImageParams, inputs: ImageInputs, rewrite: Rewrite, timing: Timing
    ) -> ImageStream:
        refuse_if_set(**params.extra_args)
        if inputs.history:
            raise unsupported("messages")
        fetcher = Fetcher(context.limits)

        async def fetch(image: ImageUrl) -> ImageUrl:
            return replace(image, url=await fetcher.fetch(image.url)) if isinstance(image.url, str) else image

        with timing.stage("media"):
            images = await for_each_part(fetch, [*inputs.images, inputs.mask] if inputs.mask else inputs.images)
            mask = images.pop() if inputs.mask else None
            params, sources = await context.client.store(PreprocessImages(params, images, mask))
        params = await rewrite(params)
        if self.stages(context.model) == ("diffusion",):
            return context.client.stream(RunPipeline(params, sources))
        return generate_images(context, EncodePrompt(params), sources if images else None)
