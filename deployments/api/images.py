"""A drawing task's pictures as OpenAI's replies, whole or streamed."""

import base64
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import Any

from fastapi.responses import Response

from deployments.api.catalog import Catalog
from deployments.api.image_schema import ImageRequest
from deployments.api.responses import EventStream, event, failure_event, timed
from triptych.chat.task import ChatTask
from triptych.errors import invalid, unsupported
from triptych.imagegen.task import ImageTask
from triptych.imagegen.types import GeneratedImage, ImageInputs
from triptych.timing import Timing


async def create(catalog: Catalog, request: ImageRequest, inputs: ImageInputs) -> Response:
    timing = Timing()
    if not request.stream:
        return timed(await whole(catalog, request, inputs, timing), timing)
    source = _pictures(catalog, request, inputs, timing, background=False)
    # Headers wait for the first picture, so that a refusal has its own status.
    kind = "image_edit" if inputs.images else "image_generation"
    return EventStream(_events(kind, await anext(source), source), source)


async def whole(
    catalog: Catalog, request: ImageRequest, inputs: ImageInputs, timing: Timing, background: bool = False
) -> dict[str, Any]:
    pictures = [picture async for picture in _pictures(catalog, request, inputs, timing, background)]
    data = [_image(picture) for picture in sorted(pictures, key=lambda picture: picture.index)]
    for image in data if request.response_format == "url" else ():
        image["url"] = f"data:image/{request.output_format};base64,{image.pop('b64_json')}"
    return {"created": int(time.time()), "data": data, **_facts(pictures[0])}


async def _pictures(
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
        async with aclosing(task.run(params, inputs, rewriter, timing)) as pictures:
            async for picture in pictures:
                yield picture


def _default_model(catalog: Catalog) -> str:
    """For a request that names none."""
    names = catalog.models_with(ImageTask)
    if "image" in names or "image" in catalog.failures:
        return "image"
    if len(names) != 1:
        raise invalid("model", f"name one of {', '.join(names)}" if names else "this server has no image model")
    return names[0]


async def _events(
    kind: str, picture: GeneratedImage | None, rest: AsyncGenerator[GeneratedImage, None]
) -> AsyncGenerator[str, None]:
    try:
        while picture:
            data = {"index": picture.index, "created_at": int(time.time()), "quality": "auto", **_facts(picture)}
            if picture.preview is None:
                data |= {"type": f"{kind}.completed"}
            else:
                data |= {"type": f"{kind}.partial_image", "partial_image_index": picture.preview}
            yield f"event: {data['type']}\n{event(data | _image(picture))}"
            picture = await anext(rest, None)
    except Exception as error:
        yield failure_event(error)


def _image(picture: GeneratedImage) -> dict[str, Any]:
    params = picture.params
    texts = {"revised_prompt": params.revised_prompt or params.rewritten * params.prompt, "reasoning": params.reasoning}
    image = {"b64_json": base64.b64encode(picture.file).decode(), "seed": params.seed + picture.index}
    return image | {key: text for key, text in texts.items() if text}


def _facts(picture: GeneratedImage) -> dict[str, Any]:
    assert picture.params.size
    size = "{}x{}".format(*picture.params.size)
    return {"size": size, "output_format": picture.params.format, "background": "opaque"}
