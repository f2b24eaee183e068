"""Runs each parser over the same pages, in this process and one parser at a time."""

import asyncio
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphs.compare.agreement import agreement
from graphs.compare.report import report
from graphs.compare.results import ComparedPage, Parser, Result
from graphs.jobs.job import parse_job
from graphs.local_models import loaded_task, local_context
from triptych.chat.media import share_document
from triptych.documents import office
from triptych.documents.job import file_name
from triptych.documents.kind import DocumentParser
from triptych.documents.no_model import NoModel
from triptych.documents.task import ParseTask
from triptych.documents.types import PageOptions
from triptych.errors import BadRequest, JobError, TriptychError
from triptych.jobs.items import Item, is_url, read_item
from triptych.jobs.job import Job
from triptych.jobs.storage import to_uri
from triptych.media.pages.source import PageSource
from triptych.runtime.devices.cores import stage_threads
from triptych.settings import Limits
from triptych.text.page import Page
from triptych.timing import Timing
from triptych.types import Document


@dataclass(frozen=True)
class _File:
    document: Document
    pages: list[ComparedPage]


def compare(
    paths: Sequence[str], models: Sequence[str], config: Path | None, options: PageOptions, max_pages: int, output: Path
) -> None:
    """Every model and file is checked before any weights are loaded."""
    if output.is_dir() or not output.parent.is_dir():
        raise JobError(f"--output must be a file in a folder that exists, and {output} is not")
    jobs = {name: parse_job(config, name, options.max_tokens, options.mode).job for name in models}
    try:
        parsers, pages = asyncio.run(_run(paths, jobs, options, max_pages))
    except TriptychError as error:
        raise JobError(error.message) from None
    output.write_text(report(parsers, pages, options.mode), "utf-8", errors="replace")
    print(f"Wrote {output}", file=sys.stderr)


async def _run(
    paths: Sequence[str], jobs: dict[str, Job], options: PageOptions, max_pages: int
) -> tuple[list[Parser], list[ComparedPage]]:
    limits = next(iter(jobs.values())).limits
    source = PageSource(limits, stage_threads())
    for job in jobs.values():
        await job.check(local_context(job.kind, limits, source, {}))
    files = [await _open(path, limits, source, max_pages) for path in paths]
    parsers = [await _run_parser(name, job, files, options, source) for name, job in jobs.items()]
    return parsers, [page for file in files for page in file.pages]


async def _open(path: str, limits: Limits, source: PageSource, max_pages: int) -> _File:
    """Reads the text layer of the file's first pages."""
    if Path(path).is_dir():  # noqa: ASYNC240 (nothing else runs yet)
        raise JobError(f"{path} is a folder. Give the files to compare, such as {Path(path, '*.pdf')}")
    item = Item(path if is_url(path) else to_uri(path))
    context = local_context(NoModel(), limits, source, {})
    try:
        data = await read_item(item, limits)
        document = replace(await share_document(context, data), name=file_name(item))
        original = replace(document, data=data)
        if office.is_office(original):
            raise BadRequest("no parser reads an office or web file, so there is nothing to compare.")
        count = source.count(original)
    except BadRequest as error:
        raise JobError(f"{path}: {error.message}") from None
    if count > max_pages:
        print(f"{path}: comparing the first {max_pages} of its {count} pages (--max-pages)", file=sys.stderr)
    options = PageOptions(mode="text", with_page=True)
    layers = ParseTask(context, 2, 2).run(document, range(min(count, max_pages)), options, Timing())
    return _File(document, [ComparedPage(path, layer) async for layer in layers])


async def _run_parser(name: str, job: Job, files: list[_File], options: PageOptions, source: PageSource) -> Parser:
    """Pages go one at a time, so that each has a time of its own."""
    options = replace(options, adapter=job.adapter)
    start = time.perf_counter()
    async with loaded_task(job.kind, ParseTask, job.limits, source, "to compare") as task:
        load_seconds = time.perf_counter() - start
        for file in files:
            for compared in file.pages:
                start = time.perf_counter()
                page = await _parse(task, file.document, compared.layer.index, options)
                seconds = time.perf_counter() - start
                compared.results.append(Result(page, seconds, agreement(page, compared.layer)))
                print(f"{name}: {compared.path}, page {page.index + 1}: {page.error or page.status}", file=sys.stderr)
    dialect = job.kind.dialect if isinstance(job.kind, DocumentParser) else None
    source_name = job.kind.model.settings.source
    return Parser(name, f"{source_name}, as {dialect.name}" if dialect else source_name, load_seconds)


async def _parse(task: ParseTask, document: Document, index: int, options: PageOptions) -> Page:
    """A parser that is down fails its own pages, and the others' results are still written."""
    try:
        [page] = [page async for page in task.run(document, [index], options, Timing())]
    except TriptychError as error:
        return Page(index, "failed", error=error.message)
    return page
