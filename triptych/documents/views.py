"""A page or a crop as an image that passes from stage to stage, and its way through the `layout` stage."""

import io
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from PIL import Image

from triptych.documents.calls import PageMedia, page_dpi
from triptych.documents.layout_model.regions import Detection
from triptych.graph.calls import Call, Ref, StoredCall
from triptych.graph.kind import TaskContext
from triptych.graph.media_stage import MEDIA, load_document_bytes
from triptych.types import PageInfo, PageRef

if TYPE_CHECKING:
    from triptych.documents.layout_model.stage import LayoutStage

LAYOUT = "layout"


@dataclass(frozen=True)
class RenderView(StoredCall[PageMedia, PageInfo, bytes]):
    """A page or a crop as a PNG, which is empty if it is blank or has parts. Without an `attempt`, as it is shown."""

    stage = MEDIA
    view: PageRef

    async def run(self, media: PageMedia) -> tuple[PageInfo, bytes]:
        view = replace(self.view, document=await load_document_bytes(self.view.document))
        pages = media.processor.pages
        render = pages.render if view.attempt is None else pages.inspect

        def work() -> tuple[PageInfo, bytes]:
            image, page_info = render(view, page_dpi(media.processor))
            return page_info, b"" if page_info.blank or page_info.parts else as_png(image)

        return await media.threads.decode(work, "images")


@dataclass(frozen=True)
class Detect(Call["LayoutStage", tuple[list[Detection], tuple[int, int]]]):
    """Returns the detections in reading order, and the size of the rotated image."""

    stage = LAYOUT
    gives_way = True
    png: Ref[bytes]
    rotation: int

    async def run(self, layout: "LayoutStage") -> tuple[list[Detection], tuple[int, int]]:
        return await layout.detect(await self.png.get(), self.rotation)


async def render_view(context: TaskContext, view: PageRef) -> tuple[PageInfo, Ref[bytes]]:
    async def render_again() -> Ref[bytes]:
        return (await context.client.store(RenderView(view)))[1]

    async with context.input_slot:
        page_info, png = await context.client.store(RenderView(view))
    png.rebuild = render_again
    return page_info, png


async def find_detections(
    context: TaskContext, png: Ref[bytes], rotation: int = 0
) -> tuple[list[Detection], tuple[int, int]]:
    with context.pending.expect(layout=1):
        return await context.client.call(Detect(png, rotation))


def as_png(image: Image.Image) -> bytes:
    """It has none of the source's metadata, by which a reader might rotate or recolour it once more."""
    image.info = {}
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
