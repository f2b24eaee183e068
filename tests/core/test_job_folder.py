"""A job's folder: what is left to do, what is refused, and the files that follow from its rows."""

import asyncio
import csv
import json
import shutil
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from tests.jobs import CAPTION, PARSE, resumed
from triptych.documents.job_files import DocumentWriter
from triptych.errors import BadRequest, JobError, Unavailable
from triptych.jobs.crashes import CrashLog
from triptych.jobs.exports import export
from triptych.jobs.items import Item
from triptych.jobs.lock import locked
from triptych.jobs.work import ProbedStep, Work, run_step

A, B = Item("/in/a.jpg", "1", "a.jpg"), Item("/in/b.jpg", "1", "b.jpg")


def start(path, *items, task=CAPTION, retry=False, **settings):
    folder, listing = resumed(path, map(replace, items), task, retry, **{"prompt": "p"} | settings)
    return folder, list(listing.remaining())


def row(item, status="ok", **more):
    return {
        "source": item.source,
        "version": item.version,
        "name": item.name,
        "origin": item.origin,
        "status": status,
        **more,
    }


def stored(path, *columns):
    return sorted(tuple(row.values()) for row in pq.read_table(path / "data", columns=list(columns)).to_pylist())


def test_only_what_is_missing_changed_or_retried_is_done(tmp_path):
    folder, todo = start(tmp_path, A, B, A)
    assert todo == [A, B]
    folder.commit([row(A, caption="old"), row(B, "failed")])
    export(folder, "txt")
    assert start(tmp_path, A, B)[1] == []
    assert start(tmp_path, A, retry=True)[1] == []
    assert start(tmp_path, A, B, retry=True)[1] == [B]
    assert stored(tmp_path, "source") == [(A.source,)]
    assert json.loads((tmp_path / "job.json").read_text())["counts"] == {"rows": 1, "ok": 1, "failed": 0}
    assert start(tmp_path, changed := replace(A, version="2"))[1] == [changed]
    assert [*(tmp_path / "data").iterdir(), *(tmp_path / "txt").iterdir()] == []


def test_a_prompt_changes_only_within_its_manifest_and_a_file_that_has_gone_keeps_its_row(tmp_path):
    one, two = (Item(A.source, f"1+{n}", "a.jpg", origin=f"/m{n}.csv") for n in "12")
    inside = Item("/m1.csv#1", "x", "m1/1", origin="/m1.csv")
    for items in ([one, inside], [two]):
        folder, todo = start(tmp_path, *items)
        folder.commit([row(item) for item in todo])
    assert start(tmp_path, replace(two, version="missing+2"))[1] == []
    assert stored(tmp_path, "version") == [("1+1",), ("1+2",), ("x",)]
    assert len(start(tmp_path, replace(one, version="1+3"))[1]) == 1
    assert stored(tmp_path, "version") == [("1+2",)]


def test_a_text_file_does_not_outlive_its_row(tmp_path):
    for caption in ("old", "new"):
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        folder, _ = start(tmp_path, A)
        folder.commit([row(A, caption=caption)])
        export(folder, "txt")
    assert (tmp_path / "txt/a.txt").read_text() == "new\n"


def test_other_settings_and_a_second_job_are_refused(tmp_path):
    start(tmp_path, A, prompt="a mistake")
    start(tmp_path, A)[0].commit([row(A)])
    with pytest.raises(JobError, match="prompt was 'p', and is now 'q'"):
        start(tmp_path, A, prompt="q")
    with pytest.raises(JobError, match=r"task was 'caption', and is now 'parse'\. "):
        start(tmp_path, A, task=PARSE, prompt=None)
    with locked(str(tmp_path)), pytest.raises(JobError, match="another job"), locked(str(tmp_path)):
        pass
    (tmp_path / "job.json").write_text('{"format_version": 3}')
    with pytest.raises(JobError, match="format version 3"):
        start(tmp_path, A)


def test_a_document_goes_on_at_its_missing_pages_and_is_put_together_in_order(tmp_path):
    def page(number, status="ok"):
        return row(A, status, page=number, pages=3, markdown=f"page {number}")

    start(tmp_path, A, task=PARSE)[0].commit([page(2), page(1, "failed")])
    folder, (item,) = start(tmp_path, A, task=PARSE)
    assert item.done_pages == {1, 2}
    documents = DocumentWriter(folder)
    folder.commit([page(0)])
    documents.add([page(0)])
    assert (tmp_path / "markdown/a.md").read_text() == "page 0\n\n<!-- page 1 failed -->\n\npage 2\n"

    folder, (item,) = start(tmp_path, A, task=PARSE, retry=True)
    assert (item.done_pages, (tmp_path / "markdown/a.md").exists()) == ({0, 2}, False)
    folder.commit([page(1)])
    # As if the job had been killed before it wrote the file.
    DocumentWriter(start(tmp_path, A, task=PARSE)[0])
    assert (tmp_path / "markdown/a.md").read_text() == "page 0\n\npage 1\n\npage 2\n"


def test_a_pdf_keeps_its_name_beside_the_word_file_that_it_was_made_from(tmp_path):
    items = [Item(f"/in/{name}", "1", name) for name in ("a.docx", "a.pdf")]
    word, pdf = start(tmp_path, *items, task=PARSE)[1]
    assert pdf.name == "a.pdf" and word.name.startswith("a-")


def test_names_stay_apart_and_inside_and_formulas_stay_text(tmp_path):
    names = ["x.jpg", "x.png", "X.jpg", "../../up.jpg", "/abs.jpg", "=cmd.jpg", "x.txt/y.jpg", "é" * 300 + ".jpg", ".."]
    items = [Item(f"/in/{n}/{name}", "1", name) for n, name in enumerate(names)]
    for some in (items[1:2], items):
        folder, todo = start(out := tmp_path / "deep" / "out", *some)
        folder.commit([row(item, caption=f"={item.source}") for item in todo])
    for kind in ("txt", "jsonl", "csv"):
        export(folder, kind)
    texts = sorted(file.read_text() for file in (out / "txt").rglob("*.txt"))
    assert texts == sorted(f"={item.source}\n" for item in items)
    assert (out / "txt/x.txt").read_text() == "=/in/1/x.png\n"
    assert [file for file in tmp_path.rglob("*") if file.is_file() and out not in file.parents] == []
    assert {"file_name": "=cmd.jpg", "text": "=/in/5/=cmd.jpg", "truncated": False} in map(
        json.loads, (out / "metadata.jsonl").open()
    )
    assert ["'=cmd.jpg", "'=/in/5/=cmd.jpg", "false"] in csv.reader((out / "metadata.csv").open())


async def test_of_the_rows_in_a_crashing_worker_only_the_guilty_one_fails(tmp_path):
    results = {}

    async def run(log, key, crash):
        try:
            async with log.watching(key):
                await asyncio.sleep(0.01)
                if key == "bad":
                    crash.set_result({mark.name for mark in tmp_path.iterdir()})
                await asyncio.sleep(0.01)
            results[key] = "ok"
        except BadRequest as error:
            results[key] = error.message

    for _ in range(4):
        log, crash = CrashLog(tmp_path), asyncio.Future()
        results.clear()
        await asyncio.gather(*(run(log, key, crash) for key in ("a", "bad", "b")))
        # A dead worker leaves its marks.
        for name in crash.result() if crash.done() else ():
            (tmp_path / name).touch()
    assert results == {"a": "ok", "bad": "it crashed its worker.", "b": "ok"}


async def test_a_dead_engine_is_no_rows_fault():
    async def dead(work):
        raise Unavailable("The engine has died.")

    with pytest.raises(JobError, match="engine has died"):
        await run_step("decoder", Work("key", 1), dead)


async def test_a_row_that_a_working_encoder_fails_on_is_blamed():
    broken = {"huge"}

    async def encode(work):
        if work.key in broken:
            raise Unavailable("Out of memory.", "encoder_failed")
        return work.finished()

    step = ProbedStep(encode)
    outcomes = [(await run_step("encoder", Work(key, 1), step)).fields.get("error") for key in ("a", "huge")]
    assert outcomes == [None, "encoder: Out of memory."]
    broken |= {"a", "b"}
    with pytest.raises(JobError):
        await run_step("encoder", Work("b", 1), step)


def test_a_worker_that_dies_as_it_loads_ends_the_job(tmp_path):
    for _ in range(6):
        CrashLog(tmp_path).check()
    with pytest.raises(JobError, match="keeps dying"):
        CrashLog(tmp_path).check()


def test_a_folder_resumes_when_its_models_gain_a_setting_that_is_unset(tmp_path):
    def opened(**model):
        return start(tmp_path, A, models={"vision": {"model": "a/b", **model}})[0]

    opened().commit([row(A)])
    assert opened(jpeg_decoding=None).total == 1
    with pytest.raises(JobError, match="other settings"):
        opened(jpeg_decoding="reduced")
