"""The image routes' replies, in OpenAI's format, whole or streamed."""

import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import Any

import pybase64
from fastapi.responses import Response
from pydantic_core import to_json

from deployments.api.catalog import Catalog
from deployments.api.image_schema import ImageRequest
from deployments.api.replies import EventStream, event, failure_event, server_timing
from triptych.chat.task import ChatTask
from triptych.errors import invalid, unsupported
from triptych.imagegen.task import ImageTask
from triptych.imagegen.types import GeneratedImage, ImageInputs
from triptych.timing import Timing


async def create(catalog: Catalog, request: ImageRequest, inputs: ImageInputs) -> Response:
    timing = Timing()
    if not request.stream:
        # For an image's megabytes of base64, `json.dumps` would take six times as long.
        body = to_json(await whole(catalog, request, inputs, timing))
        return Response(body, headers=server_timing(timing), media_type="application/json")
    source = _generate(catalog, request, inputs, timing, background=False)
    # Headers wait for the first image, so that a refusal has its own status.
    event_type = "image_edit" if inputs.images else "image_generation"
    return EventStream(_events(event_type, await anext(source), source), source)


async def whole(
    catalog: Catalog, request: ImageRequest, inputs: ImageInputs, timing: Timing, background: bool = False
) -> dict[str, Any]:
    images = [image async for image in _generate(catalog, request, inputs, timing, background)]
    data = [_file_and_seed(image) for image in sorted(images, key=lambda image: image.index)]
    if request.response_format == "url":
        for item in data:
            item["url"] = f"data:image/{request.output_format};base64,{item.pop('b64_json')}"
    return {"created": int(time.time()), "data": data, **_size_and_format(images[0])}


async def _generate(
    catalog: Catalog, request: ImageRequest, inputs: ImageInputs, timing: Timing, background: bool
) -> AsyncGenerator[GeneratedImage, None]:
    params = request.params(background)
    rewriter = None
    with ExitStack() as admitted:
        task = admitted.enter_context(catalog.admit(request.model or _default_model(catalog), ImageTask))
        rewrite = task.rewrite_settings
        if request.rewrite_prompt and not rewrite:
            raise unsupported("rewrite_prompt", "the config names no model that rewrites this one's prompts")
        if rewrite and request.rewrite_prompt is not False:
            rewriter = admitted.enter_context(catalog.admit(rewrite.model, ChatTask))
        async with aclosing(task.run(params, inputs, rewriter, timing)) as images:
            async for image in images:
                yield image


def _default_model(catalog: Catalog) -> str:
    """The model for a request that names none."""
    names = catalog.models_with(ImageTask)
    if "image" in names or "image" in catalog.failures:
        return "image"
    if len(names) != 1:
        raise invalid("model", f"name one of {', '.join(names)}" if names else "this server has no image model")
    return names[0]


async def _events(
    event_type: str, image: GeneratedImage | None, rest: AsyncGenerator[GeneratedImage, None]
) -> AsyncGenerator[str, None]:
    try:
        while image:
            data = {"index": image.index, "created_at": int(time.time()), "quality": "auto", **_size_and_format(image)}
            if image.preview_index is None:
                data |= {"type": f"{event_type}.completed"}
            else:
                data |= {"type": f"{event_type}.partial_image", "partial_image_index": image.preview_index}
            yield f"event: {data['type']}\n{event(data | _file_and_seed(image))}"
            image = await anext(rest, None)
    except Exception as error:
        yield failure_event(error)


def _file_and_seed(image: GeneratedImage) -> dict[str, Any]:
    encoded = pybase64.b64encode_as_string(image.file)
    return {"b64_json": encoded, "seed": image.params.seed + image.index, **image.params.reply_texts}


def _size_and_format(image: GeneratedImage) -> dict[str, Any]:
    assert image.params.size
    size = "{}x{}".format(*image.params.size)
    return {"size": size, "output_format": image.params.format, "background": "opaque"}
