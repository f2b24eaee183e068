"""A kind of model that one file outside the package declares is served, scaled and run in a job."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pyarrow.parquet as pq
import pytest

from benchmarks.jobs import write_config
from benchmarks.server import serving
from tests.manual import ROOT

pytestmark = pytest.mark.slow

ENVIRONMENT = {"PYTHONPATH": os.pathsep.join((str(ROOT / "examples"), *sys.path))}
JOB = """
import sys
from graphs.jobs.command import run
from graphs.jobs.job import configure
from toy_kind import CountJob

config, inputs, output = sys.argv[1:]
run(configure(CountJob, config), [inputs], output)
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy" / "config.json").write_text(json.dumps({"seconds": 0.25}))
    stages = {"splitter": {"min_replicas": 0}, "counter": {"min_replicas": 0, "max_replicas": 2}}
    return {"source": str(tmp_path / "toy"), "kind": "toy_kind:WordCounter", "stages": stages}


def test_it_is_served_and_scaled_from_zero_by_the_policy(model):
    with (
        serving({"models": {"words": model}}, env=ENVIRONMENT) as server,
        httpx.Client(base_url=f"{server.url}/v1", timeout=180, trust_env=False) as http,
    ):

        def replicas():
            stages = http.get("/graph").json()["stages"]
            return stages["words-splitter"]["replicas"], stages["words-counter"]["replicas"]

        def count(_):
            return http.post("/count", json={"model": "words", "text": "To be or not to be"}).json()

        assert replicas() == (0, 0)
        deadline = time.monotonic() + 180
        with ThreadPoolExecutor(8) as clients:
            while replicas() != (1, 2):
                assert time.monotonic() < deadline, server.log.read_text()
                assert list(clients.map(count, range(16))) == [{"counts": {"to": 2, "be": 2, "or": 1, "not": 1}}] * 16

        chat = http.post("/chat/completions", json={"model": "words", "messages": [{"role": "user", "content": "Hi"}]})
        assert (chat.status_code, chat.json()["error"]["message"]) == (400, "model: 'words' does not chat.")


def test_it_runs_in_a_job_that_resumes(model, tmp_path):
    (tmp_path / "in").mkdir()
    for name, data in {"a.md": b"To be or not to be", "b.md": b"", "c.md": b"\xff", "d.jpg": b""}.items():
        (tmp_path / "in" / name).write_bytes(data)
    config = write_config(tmp_path / "config.yaml", words=model)
    command = [sys.executable, "-c", JOB, config, tmp_path / "in", tmp_path / "out"]
    for new_rows in (3, 0):
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | ENVIRONMENT)
        assert result.returncode == 0, result.stderr
        assert f"2 ok and 1 failed in {tmp_path / 'out'}, of which {new_rows} are new" in result.stdout
    rows = pq.read_table(tmp_path / "out" / "data").sort_by("name").to_pylist()
    assert [row["distinct_words"] for row in rows] == [4, 0, None]
    assert rows[2]["error"].startswith("splitter: UnicodeDecodeError")
