"""Answers one request of a batch, through the same code as the live routes."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from deployments.api import chat, images, ocr
from deployments.api.body import validated
from deployments.api.catalog import Catalog
from deployments.api.chat_schema import ChatRequest
from deployments.api.image_schema import EditRequest, ImageRequest
from deployments.api.ocr_schema import OcrRequest
from triptych.errors import unsupported
from triptych.timing import Timing

Json = dict[str, Any]


async def answer(
    catalog: Catalog, endpoint: str, body: Json, pages: list[Json], save: Callable[[Json], Awaitable[None]]
) -> Json:
    """A document is resumed after its finished `pages`, and `save` gets each further page."""
    if body.get("stream"):
        raise unsupported("stream", "a batch's requests cannot stream")
    if endpoint == "/v1/chat/completions":
        return await chat.completion(catalog, validated(ChatRequest, json.dumps(body)), Timing())
    if endpoint.startswith("/v1/images/"):
        params = validated(EditRequest if endpoint.endswith("edits") else ImageRequest, json.dumps(body))
        return await images.whole(catalog, params, params.inputs(), Timing(), background=True)
    request = validated(OcrRequest, json.dumps(body))
    reply = await ocr.merged(ocr.replies(catalog, request, Timing(), pages, save))
    earlier = [{key: value for key, value in page.items() if key != ocr.RECORD} for page in pages]
    return reply | {"pages": earlier + reply["pages"]}
