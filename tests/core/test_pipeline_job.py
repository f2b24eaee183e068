"""How a row becomes a function's arguments, and how results become a table. No Ray and no model runs here."""

import csv
import datetime
import io
import json
from contextlib import contextmanager
from typing import Literal

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from graphs.config import GraphConfig
from graphs.jobs.served_pipeline import read_reply
from graphs.pipelines import load_pipeline
from triptych import BadRequest, File
from triptych.documents.no_model import NoModel
from triptych.errors import JobError
from triptych.jobs.items import Item
from triptych.jobs.manifests import manifest_items
from triptych.pipelines.job import PipelineJob
from triptych.settings import Limits


class Line(BaseModel):
    due: datetime.date | None
    amount: float


class Order(BaseModel):
    day: datetime.date
    name: str
    lines: list[Line]
    note: str | None = None


async def typed(models, files: list[File], title: str, tags: list[str] | None = None, label: str = "none") -> Order: ...


async def untyped(models): ...


async def wrongly_typed(models) -> list[int]: ...


async def optional(models, url: str, size: Literal[1, 2], count: int | None, files: list[File] | None = None): ...


def job_of(function):
    config = GraphConfig(models={"m": {"source": "m"}}, pipelines={"p": f"{__name__}:{function.__name__}"})
    return PipelineJob(NoModel(), Limits(), None, "p", load_pipeline(config, "p")[1].signature, (), {})


def exported(function, results, file_format):
    file = io.BytesIO()

    @contextmanager
    def create(name):
        assert name == f"results.{file_format}"
        yield file

    rows = ({"name": "=a", "version": "1", "result": result and json.dumps(result)} for result in results)
    job_of(function).export(file_format, rows, create)
    return io.BytesIO(file.getvalue())


async def test_a_csvs_cells_are_read_as_the_parameters_need_and_json_is_taken_as_it_is(tmp_path):
    job = job_of(typed)
    assert (job.file_columns, job.required_columns) == (["files"], ["files", "title"])
    (tmp_path / "a b.md").write_text("words")
    cells = {"title": "", "tags": '["x"]', "label": ""}
    values = await job.arguments(Item("", origin="m.csv", columns=cells, files={"files": str(tmp_path / "a b.md")}))
    assert [(file.name, file.data) for file in values.pop("files")] == [("a b.md", b"words")]
    assert values == {"title": "", "tags": ["x"]}
    cells = {"title": "t", "tags": None, "label": ""}
    assert await job.arguments(Item("", origin="m.jsonl", columns=cells)) == {"title": "t", "label": ""}
    with pytest.raises(BadRequest, match="tags: a list or an object is written as JSON"):
        await job.arguments(Item("", origin="m.csv", columns={"tags": "x, y"}))


def test_a_table_has_the_types_of_the_return_annotation_even_if_the_first_rows_failed():
    order = {"day": "2026-01-02", "name": "@b", "lines": [{"due": "2026-02-03", "amount": 2}], "note": None}
    results = [None] * 1500 + [order, order | {"lines": []}]
    table = pq.read_table(exported(typed, results, "parquet"))
    lines = pa.list_(pa.field("element", pa.struct({"due": pa.date32(), "amount": pa.float64()})))
    text = pa.string()
    assert table.schema == pa.schema(dict(name=text, day=pa.date32(), result_name=text, lines=lines, note=text))
    assert table["lines"][1500].as_py() == [{"due": datetime.date(2026, 2, 3), "amount": 2.0}]
    row = list(csv.DictReader(io.TextIOWrapper(exported(typed, results, "csv"), "utf-8")))[1500]
    assert (row["name"], row["result_name"], json.loads(row["lines"])) == ("'=a", "'@b", order["lines"])
    assert json.loads(exported(typed, [order], "jsonl").read()) == {"name": "=a", "result": order}


def test_without_an_annotation_a_column_has_its_values_type_or_else_json():
    results = [{"n": 1, "mixed": 1, "empty": {}}] * 1100 + [
        {"n": 1.5, "mixed": "x", "late": [True], "big": 2**70},
        "text",
    ]
    first, *_, odd, last = pq.read_table(exported(untyped, results, "parquet")).to_pylist()
    assert (first["n"], first["mixed"], first["empty"], first["late"]) == (1.0, "1", "{}", None)
    assert (odd["n"], odd["mixed"], odd["late"], odd["big"]) == (1.5, '"x"', [True], str(2**70))
    assert last["result"] == "text"


def test_no_value_is_changed_to_fit_its_column():
    assert pq.read_table(exported(wrongly_typed, [[0.9]], "parquet"))["result"].to_pylist() == ["[0.9]"]
    results = [{"Name": 2**60 + 1}] * 1024 + [{"Name": 0.5}]
    assert pq.read_table(exported(untyped, results, "parquet"))["result_Name"][0].as_py() == str(2**60 + 1)


async def test_an_optional_file_takes_no_other_column_and_several_files_are_a_json_list(tmp_path):
    job, manifest = job_of(optional), tmp_path / "m.csv"
    manifest.write_text("url,source,size,count\nhttps://a.example,wikipedia,2,\n")
    (item,) = manifest_items(str(manifest), job)
    assert await job.arguments(item) == {"url": "https://a.example", "size": 2, "count": None}
    (tmp_path / "[1] a.md").write_text("a")
    manifest.write_text('url,size,count,files\nu,1,007,"[""[1] a.md"", ""data:,b""]"\nu,1,1,[1] a.md\n')
    several, one = [await job.arguments(item) for item in manifest_items(str(manifest), job)]
    assert [[file.data for file in each["files"]] for each in (several, one)] == [[b"a", b"b"], [b"a"]]


def error(kind, code):
    return json.dumps({"error": {"message": "why", "type": kind, "code": code}})


@pytest.mark.parametrize(
    ("status", "text", "raised"),
    [
        (400, error("invalid_request_error", None), BadRequest),
        (500, error("server_error", "pipeline_failed"), BadRequest),
        (200, f"data: 1\n\ndata: {error('server_error', 'pipeline_failed')}\n\n", BadRequest),
        (200, f"data: 1\n\ndata: {error('server_error', 'stage_unavailable')}\n\n", BadRequest),
        (200, "data: 1\n\n", JobError),
        (404, error("invalid_request_error", "pipeline_not_found"), JobError),
        (429, error("rate_limit_error", "overloaded"), JobError),
        (503, error("server_error", "model_load_failed"), JobError),
        (502, "<html>", JobError),
    ],
)
def test_a_servers_error_fails_the_row_only_if_it_is_the_rows_fault(status, text, raised):
    with pytest.raises(raised):
        read_reply(httpx.Response(status, text=text), streams=True)
    assert read_reply(httpx.Response(200, text='data: "a\u2028b"\n\ndata: [DONE]\n\n'), streams=True) == ["a\u2028b"]
