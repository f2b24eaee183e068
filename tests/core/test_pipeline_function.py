"""What a function's signature and source say, and how its faults are reported. No model runs here."""

import asyncio
import json
import subprocess
import sys
import textwrap
import uuid

import pytest
import yaml
from pydantic import ValidationError

from deployments.api.body import validated
from graphs.config import GraphConfig
from graphs.layout import plan
from graphs.pipelines import load_pipeline, pipeline_specs
from graphs.serve_file import read_serve_file
from tests.manual import ROOT
from tests.pictures import data_url, noise, saved
from triptych import BadRequest, Models
from triptych.errors import TriptychError
from triptych.settings import Limits

HEADER = """
import asyncio, dataclasses, datetime, sys
from collections.abc import AsyncIterator
import numpy as np
from pydantic import BaseModel, Field, field_validator
from triptych import BadRequest, File, Models
"""
MODELS = {name: {"source": "absent"} for name in ("vision", "embed", "parse")}
MODELS["vision"]["aliases"] = ["eyes"]
MODELS["image"] = {"source": "absent", "rewrite": "eyes"}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(source, **settings):
        module = f"user_{uuid.uuid4().hex}"
        (tmp_path / f"{module}.py").write_text(HEADER + textwrap.dedent(source))
        pipelines = {"p": {"function": f"{module}:f", **settings}}
        return load_pipeline(GraphConfig(models=MODELS, pipelines=pipelines, code_folder=tmp_path), "p")

    return load


async def run(function, body, limits=Limits(), **handles):  # noqa: B008
    arguments = validated(function.arguments, json.dumps(body))
    return [json.loads(each) async for each in function.run(Models(handles), arguments, limits, "request 7")]


def test_importing_the_public_names_loads_no_other_library():
    program = "import sys; from triptych import File, Models; sys.exit(bool({'pydantic', 'numpy'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


async def test_the_signature_validates_the_body_whatever_its_parameters_are_called(load):
    function, spec = load("""
        async def f(models, schema: str, _id: int, model_name: str = "m", *, json: float = Field(2, gt=0)) -> list:
            return [schema, _id, model_name, json]
    """)
    assert await run(function, {"schema": "s", "_id": 3}) == [["s", 3, "m", 2]]
    assert spec.signature.request["required"] == ["schema", "_id"]
    assert spec.signature.request["properties"]["json"]["exclusiveMinimum"] == 0
    good = {"schema": "s", "_id": 3}
    for body, param in [({"_id": 1}, "schema"), (good | {"json": 0}, "json"), (good | {"x": 0}, "x")]:
        with pytest.raises(BadRequest) as refused:
            await run(function, body)
        assert refused.value.param == param


async def test_files_are_fetched_wherever_they_stand_and_are_returned_as_data_urls(load):
    function, spec = load("""
        class Pair(BaseModel):
            left: File
        async def f(models: Models, files: list[File], pair: Pair, extra: File | None = None) -> dict:
            return {"names": [each.name for each in files], "same": files[0], "pair": pair, "extra": extra}
    """)
    url = data_url(saved(noise(1, (8, 8))))
    body = {"files": [url, {"url": "data:,a", "name": "a.md"}, "data:text/csv,a"], "pair": {"left": url}}
    (result,) = await run(function, body)
    assert result == {"names": ["file.png", "a.md", "file.csv"], "same": url, "pair": {"left": url}, "extra": None}
    assert "p.request.Pair" in spec.signature.definitions

    for bad in ("/etc/passwd", "file:///etc/passwd", 3, {"path": "x"}):
        with pytest.raises(BadRequest) as refused:
            await run(function, body | {"files": [url, bad]})
        assert refused.value.param == "files[1]"
    with pytest.raises(BadRequest, match="over the limit of 100 bytes"):
        await run(function, body, Limits(max_body_bytes=100))
    with pytest.raises(BadRequest, match="2,001 files"):
        await run(function, body | {"files": ["data:,a"] * 2000})


async def test_results_become_json(load):
    function, _ = load("""
        @dataclasses.dataclass
        class Point:
            day: datetime.date
        async def f(models) -> np.ndarray:
            return [np.arange(2), np.float32(0.5), float("nan"), Point(datetime.date(2020, 1, 2)), "two\\nlines"]
    """)
    assert await run(function, {}) == [[[0, 1], 0.5, None, {"day": "2020-01-02"}, "two\nlines"]]


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("sys.exit(3)", "SystemExit: 3"),
        ("raise asyncio.CancelledError", "CancelledError"),
        ("return object()", "holds a object"),
        ("models['no' + 'ne']", "has no model 'none'"),
        ("async with asyncio.TaskGroup() as group: group.create_task(asyncio.to_thread(int, 'x'))", "ValueError"),
    ],
)
async def test_an_exception_is_one_error_with_the_requests_id_and_a_logged_traceback(load, logged, statement, cause):
    function, _ = load(f"async def f(models):\n    {statement}")
    with pytest.raises(TriptychError, match=f"Pipeline 'p' failed on request 7: .*{cause}") as failed:
        await run(function, {})
    assert (failed.value.status, failed.value.code) == (500, "pipeline_failed")
    assert logged.text.count("Pipeline 'p' failed on request 7") == 1
    assert "Traceback" in logged.text


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr("triptych.pipelines.function.logger.propagate", True)
    return caplog


async def test_a_refusal_keeps_its_status_and_cancelling_is_no_failure(load, logged):
    function, _ = load("""
        class Mine(BadRequest):
            pass
        async def f(models, refuse: bool):
            if refuse:
                raise Mine("no.", "mine")
            await models["vision"]()
    """)
    with pytest.raises(BadRequest) as refused:
        await run(function, {"refuse": True})
    assert (type(refused.value), refused.value.code) == (BadRequest, "mine")

    begun = asyncio.Event()

    async def wait():
        begun.set()
        await asyncio.Future()

    task = asyncio.ensure_future(run(function, {"refuse": False}, vision=wait))
    await begun.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not logged.text


EVERY = set(MODELS)


@pytest.mark.parametrize(
    ("statement", "settings", "known", "reachable"),
    [
        ("await models['eyes'].chat(await models.fetch(x))", {}, {"vision"}, {"vision"}),
        ("await models['image'].generate_image(x)", {}, {"image", "vision"}, {"image", "vision"}),
        ("await models['embed'].embed([await models[x].chat(x)])", {}, {"embed"}, EVERY),
        ("await helper(models)", {}, set(), EVERY),
        ("await helper(models)", {"models": ["embed"]}, {"embed"}, {"embed"}),
        ("await models['parse'].parse(x, schema=x)", {}, {"parse"}, EVERY),
        ("await models['parse'].parse(x, schema=x, annotation_model='vision')", {}, *[{"parse", "vision"}] * 2),
    ],
)
def test_the_models_that_a_function_uses_are_read_from_its_source(load, statement, settings, known, reachable):
    _, spec = load(f"async def f(models, x):\n    {statement}", **settings)
    assert (spec.models, spec.reachable) == (known, reachable)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(models): pass", "must be defined with `async def`"),
        ("async def f(file: File): pass", "first parameter must be `models: Models`"),
        ("async def f(models, *files): pass", "`files` must be one that can be given by its name"),
        ("async def f(models, x: 'Missing'): pass", "'Missing' is not defined"),
        ("async def f(models, x: np.ndarray): pass", "numpy.ndarray"),
        ("async def f(models, x: list[str | File]): pass", r"`str \| File` is ambiguous"),
        ("async def g(models): pass", r"no attribute 'f' \(the module is .*user_"),
        ("import absent_library", r"No module named 'absent_library' \(in .*user_.*line 7\)"),
        ("async def f(models): models['visoin']", "uses 'visoin', but the config has vision, eyes, embed"),
    ],
)
def test_a_function_that_cannot_be_a_pipeline_is_refused_with_the_cause(load, source, message):
    with pytest.raises(ValueError, match=f"pipeline 'p'.*{message}"):
        load(source)


def test_modules_are_found_beside_the_config_and_a_stage_takes_a_gpu_only_if_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "beside.py").write_text("async def f(models): pass")
    stages = {"plain": "beside:A", "pooled": {"source": "beside:A", "pool": "small", "max_replicas": 2}}
    args = {"models": MODELS, "stages": stages, "pipelines": {"p": "beside:f"}, "pools": {"small": {"gpus": 2}}}
    file = tmp_path / "config.yaml"
    file.write_text(yaml.safe_dump({"applications": [{"import_path": "graphs.app:build", "args": args}]}))
    schema, config = read_serve_file(file, None, None)
    assert GraphConfig.model_validate(schema.applications[0].args) == config
    assert load_pipeline(config, "p")[1].reachable == set()
    _, shares = plan(config.only(stages), 2)
    assert (shares["plain-stage"].gpus, shares["pooled-stage"].pool) == (0, "small")
    assert shares["pooled-stage"].gpus > 0


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"pipelines": {"p": "mine.py:f"}}, "write 'mine.py:f' as module:name"),
        ({"pipelines": {"p": "mine.f"}}, "as module:name"),
        ({"pipelines": {"a/b": "mine:f"}}, "pattern"),
        ({"stages": {"eyes": "mine:A"}}, "eyes names several"),
    ],
)
def test_a_wrong_entry_is_refused(args, message):
    with pytest.raises(ValidationError, match=message):
        GraphConfig.model_validate({"models": MODELS, **args})


def test_the_examples_config_loads_and_each_pipeline_has_its_own_models(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    _, config = read_serve_file(ROOT / "examples/pipelines/config.yaml", None, None)
    assert {name: spec.reachable for name, spec in pipeline_specs(config).items()} == {
        "index": {"parse", "embed"},
        "ask": {"embed", "search", "rerank", "chat"},
        "invoice": {"parse", "chat"},
        "scenes": {"cuts", "whisper", "vision"},
    }
