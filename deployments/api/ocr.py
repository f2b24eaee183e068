"""A parse task's pages as Mistral's reply, whole or streamed."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi.responses import Response

from deployments.api.catalog import Catalog
from deployments.api.ocr_pages import PageWriter
from deployments.api.ocr_schema import OcrRequest
from deployments.api.responses import DONE, EventStream, event, failure_event, timed
from triptych.tasks.timing import Timing

Reply = dict[str, Any]


async def recognise(catalog: Catalog, request: OcrRequest) -> Response:
    timing = Timing()
    replies = _replies(catalog, request, timing)
    if request.stream:
        # Headers wait for the first page, so that a refusal has its own status.
        return EventStream(_events(await anext(replies), replies), replies)
    pages = []
    async for reply in replies:
        pages += reply["pages"]
    return timed(reply | {"pages": pages}, timing)


async def _replies(catalog: Catalog, request: OcrRequest, timing: Timing) -> AsyncGenerator[Reply, None]:
    """One for each page, with the usage so far."""
    writer, done = PageWriter(request), 0
    with catalog.admit(request.model) as tasks:
        with timing.stage("media"):
            document, wanted = await tasks.parse.open(request.document.file(), request.password, request.wanted())
        options = request.options(catalog.adapter(request.model))
        async with aclosing(tasks.parse.run(document, wanted, options, timing)) as pages:
            async for page in pages:
                done += 1
                usage = {"pages_processed": done, "pages_total": len(wanted), "doc_size_bytes": document.size}
                yield {"model": request.model, "pages": [writer.write(page)], "usage_info": usage}


async def _events(first: Reply, rest: AsyncGenerator[Reply, None]) -> AsyncGenerator[str, None]:
    yield event(first)
    try:
        async for reply in rest:
            yield event(reply)
    except Exception as error:
        yield failure_event(error)
    else:
        yield DONE
