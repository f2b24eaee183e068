"""A chat task's chunks as OpenAI's replies, whole or streamed."""

import json
import logging
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from deployments.api import choices
from deployments.api.catalog import Catalog
from deployments.api.chat_schema import ChatRequest
from deployments.api.errors import error_body
from triptych.errors import TriptychError
from triptych.tasks.timing import Timing
from triptych.types import TextChunk, Usage

logger = logging.getLogger("ray.serve")


class EventStream(StreamingResponse):
    """Closes `source` however the response ends, so that a disconnect frees its request at once."""

    def __init__(self, events: AsyncGenerator[str, None], source: AsyncGenerator[Any, None]) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            # Serve cancels the request on a disconnect, so Starlette need not listen for one.
            await self.stream_response(send)


async def complete(catalog: Catalog, request: ChatRequest) -> Response:
    timing, options = Timing(), request.options(request.model if request.model in catalog.parents else None)

    async def answer() -> AsyncGenerator[TextChunk, None]:
        with catalog.admit(request.model) as chat:
            async with aclosing(chat.run(request.conversation(), options, timing)) as chunks:
                async for chunk in chunks:
                    yield chunk

    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": request.model}
    source = answer()
    if request.stream:
        # Headers wait for the first token, so that a refusal has its own status.
        return EventStream(_events(request, head, await anext(source), source), source)
    chunks = [chunk async for chunk in source]
    answers = [choices.whole([c for c in chunks if c.choice == i], request.logprobs) for i in range(request.n)]
    body = {**head, "object": "chat.completion", "choices": answers, "usage": _usage(chunks[-1].usage)}
    figures = ", ".join(f"{stage};dur={seconds * 1000:.1f}" for stage, seconds in timing.seconds.items())
    return JSONResponse(body, headers={"Server-Timing": figures})


async def _events(
    request: ChatRequest, head: dict[str, Any], chunk: TextChunk, rest: AsyncGenerator[TextChunk, None]
) -> AsyncGenerator[str, None]:
    """What is ready together goes out as one write."""
    options = request.stream_options

    def event(choice: dict[str, Any] | None) -> str:
        data = {**head, "object": "chat.completion.chunk", "choices": [choice] if choice else []}
        if options.include_usage:
            data["usage"] = _usage(chunk.usage) if choice is None or options.continuous_usage_stats else None
        return _event(data)

    out, unfinished = "".join(event(choices.opening(index)) for index in range(request.n)), request.n
    try:
        while True:
            out += "".join(map(event, choices.streamed(chunk)))
            unfinished -= bool(chunk.finish_reason)
            if not unfinished:
                break
            if out:
                yield out
            out, chunk = "", await anext(rest)
        # Let the task end, so that its call is not cancelled.
        await anext(rest, None)
    except Exception as error:
        if not isinstance(error, TriptychError):
            logger.exception("A stream failed")
        yield out + _event(error_body(error)[1])
        return
    yield out + (event(None) if options.include_usage else "") + "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
