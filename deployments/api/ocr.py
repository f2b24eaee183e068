"""The /v1/ocr route, which answers with a parse task's pages in Mistral's shape, whole or streamed."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from fastapi.responses import Response

from deployments.api.catalog import Catalog
from deployments.api.ocr_schema import OcrRequest
from deployments.api.responses import DONE, EventStream, event, failure_event, timed
from triptych.documents.task import ParseTask
from triptych.documents.writer import PageWriter
from triptych.timing import Timing

Reply = dict[str, Any]


async def recognise(catalog: Catalog, request: OcrRequest) -> Response:
    timing = Timing()
    source = replies(catalog, request, timing)
    if request.stream:
        # Headers wait for the first page, so that a refusal has its own status.
        return EventStream(_events(await anext(source), source), source)
    pages = []
    async for reply in source:
        pages += reply["pages"]
    return timed(reply | {"pages": pages}, timing)


async def replies(
    catalog: Catalog, request: OcrRequest, timing: Timing, earlier: Sequence[Reply] = ()
) -> AsyncGenerator[Reply, None]:
    """Yields a reply for each page, with the usage so far, or a single reply without pages if none is left.

    `earlier` are the pages that a resumed batch already has.
    """
    writer = PageWriter(request.writer_options(), sum(len(page["images"]) for page in earlier))
    done = len(earlier)
    with catalog.admit(request.model, ParseTask) as task:
        with timing.stage("media"):
            document, wanted = await task.open(request.document.file(), request.password, request.wanted())

        def reply(*pages: Reply) -> Reply:
            usage = {"pages_processed": done, "pages_total": len(wanted), "doc_size_bytes": document.size}
            return {"model": request.model, "pages": list(pages), "usage_info": usage}

        remaining = wanted[done:]
        if not remaining:
            yield reply()
        options = request.options(catalog.adapter(request.model))
        async with aclosing(task.run(document, remaining, options, timing)) as pages:
            async for page in pages:
                done += 1
                yield reply(writer.write(page))


async def _events(first: Reply, rest: AsyncGenerator[Reply, None]) -> AsyncGenerator[str, None]:
    yield event(first)
    try:
        async for reply in rest:
            yield event(reply)
    except Exception as error:
        yield failure_event(error)
    else:
        yield DONE
