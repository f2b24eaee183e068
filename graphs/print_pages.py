"""`triptych parse` without an output folder: it prints Markdown from this process, with no Ray.

The model is looked up and loaded only when a page needs it, so a text PDF needs neither torch nor the network.
"""

import asyncio
import json
import sys
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from graphs.local_models import LocalAnnotator, load_task, local_context
from triptych.chat.media import share_document
from triptych.documents import office
from triptych.documents.dialects.choice import needs_layout
from triptych.documents.job import file_name, page_columns
from triptych.documents.no_model import NoModel
from triptych.documents.task import ParseTask
from triptych.documents.types import PageOptions
from triptych.documents.whole.builder import DocumentBuilder, Exports
from triptych.errors import BadRequest, JobError, TriptychError
from triptych.jobs.items import Item, is_url, read_item
from triptych.jobs.storage import to_uri
from triptych.media.pages.source import PageSource
from triptych.runtime.devices.cores import stage_threads
from triptych.settings import JOB_LIMITS, Limits, ModelSettings
from triptych.text.page import Page
from triptych.timing import Timing
from triptych.types import Document, PageRef


def print_documents(
    paths: Sequence[str], config: Path | None, model: str | None, options: PageOptions, exports: Exports
) -> bool:
    """Each page that is not read whole is named on stderr. Returns whether every page was read, and export made."""
    is_alone = len(paths) == 1 and exports == Exports(searchable_pdf=True) and not sys.stdout.isatty()
    if exports.searchable_pdf and not is_alone:
        raise JobError("without --output, --searchable-pdf takes one file and no other export, and > FILE.pdf after it")
    return asyncio.run(_Printer(config, model, replace(options, with_images=True), exports).print_all(paths))


class _Printer:
    def __init__(self, config: Path | None, model: str | None, options: PageOptions, exports: Exports) -> None:
        self._config = config
        self._model = model
        self._options = options
        self._exports = exports
        self._limits = Limits.model_validate(JOB_LIMITS)
        settings = ModelSettings(source=model) if model else None
        if config:
            from graphs.jobs.job import configured_settings, read_config

            graph = read_config(config)
            self._limits = graph.limits
            settings = configured_settings(graph, model, "parse") or settings
        # A `layout` stage sees every page that has text, so no such page is finished without the model.
        self._has_layout = settings is not None and needs_layout(settings, {})
        self._pages = PageSource(self._limits, stage_threads())
        self._layer = local_context(NoModel(), self._limits, self._pages, {})
        self._annotator = LocalAnnotator(config, exports, self._limits)
        self._held = AsyncExitStack()
        self._separator = ""

    async def print_all(self, paths: Sequence[str]) -> bool:
        async with self._held, aclosing(self._annotator):
            await self._annotator.check()
            return await self._print_each(paths)

    async def _print_each(self, paths: Sequence[str]) -> bool:
        succeeded = True
        for path in paths:
            if Path(path).is_dir():  # noqa: ASYNC240 (nothing else runs yet)
                raise JobError(f"{path} is a folder. Give --output to parse all that it holds")
            try:
                succeeded &= await self._print(path)
            except BadRequest as error:
                print(f"Error: {path}: {error.message}", file=sys.stderr)
                succeeded = False
            except TriptychError as error:
                raise JobError(error.message) from None
        return succeeded

    async def _print(self, path: str) -> bool:
        item = Item(path if is_url(path) else to_uri(path))
        data = await read_item(item, self._limits)
        document = replace(await share_document(self._layer, data), name=file_name(item))
        original = replace(document, data=data)
        succeeded = True
        with closing(DocumentBuilder(self._exports, self._annotator)) as builder:
            async with aclosing(self._parse(document, office.count_pages(self._pages, original))) as pages:
                async for page in pages:
                    await builder.add({"page": page.index, **page_columns(page)})
                    succeeded &= page.status != "failed"
                    if page.status not in ("ok", "blank"):
                        print(f"{path}, page {page.index}: {page.error or page.status}", file=sys.stderr)
            await self._print_result(builder, path, original)
        sys.stdout.buffer.flush()
        return succeeded

    async def _print_result(self, builder: DocumentBuilder, path: str, original: Document) -> None:
        """An export that is no Markdown is printed in its place."""
        exports = self._exports
        if exports.searchable_pdf:
            sys.stdout.buffer.write(builder.searchable_pdf(self._pages, original))
        elif exports.chunk_tokens or exports.schema is not None or exports.figure_schema is not None:
            for chunk in builder.chunks() if exports.chunk_tokens else ():
                print(json.dumps({"source": path, **chunk}), flush=True)
            for figure in builder.write()["figures"] if exports.figure_schema is not None else ():
                print(json.dumps({"source": path, **figure}), flush=True)
            if exports.schema is not None:
                result = await builder.annotation()
                if error := result.pop("error"):
                    raise BadRequest(error)
                print(json.dumps({"source": path, **result}), flush=True)
        elif markdown := builder.write()["markdown"]:
            sys.stdout.buffer.write(f"{self._separator}{markdown}\n".encode())
            self._separator = "\n"

    async def _parse(self, document: Document, count: int) -> AsyncGenerator[Page, None]:
        task = ParseTask(self._layer, 1, 1, self._has_layout)
        for index in range(count):
            try:
                page = await task.plan(PageRef(document, index), self._options)
            except BadRequest as error:
                page = Page(index, "failed", error=error.message)
            if isinstance(page, Page):
                yield page
                continue
            # All the remaining pages go together, so that what the model must read of them is batched.
            model_task, options = self._loaded
            async with aclosing(model_task.run(document, range(index, count), options, Timing())) as pages:
                async for page in pages:
                    yield page
            return

    @cached_property
    def _loaded(self) -> tuple[ParseTask, PageOptions]:
        from graphs.jobs.job import parse_job

        job = parse_job(self._config, self._model, self._options.max_tokens, self._options.mode).job
        task = load_task(job.kind, ParseTask, self._limits, self._pages, "which some pages need", self._held)
        return task, replace(self._options, adapter=job.adapter)
