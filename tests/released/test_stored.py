"""What a release stored opens, and its unfinished work goes on. These tests use only commands and routes."""

import json
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pyarrow.dataset as ds
import pytest
import yaml
from typer.testing import CliRunner

from benchmarks.server import serving
from graphs.cli import cli
from tests.client import Client, eventually
from tests.released.conftest import as_released
from tests.released.folders import edit_rows

INPUTS = {"caption": ["photos", "list.csv"], "parse": ["documents"]}
RESULT = {"caption": "caption", "parse": "markdown"}
# A stored result gets this mark, which it would lose if it were computed again.
STORED = " as stored"


def job_command(release, task, inputs):
    paths = [release / "inputs" / name for name in inputs]
    return list(
        map(str, [task, *paths, "--output", release / "jobs" / task, "--config", release / "serve_config.yaml"])
    )


def row_key(row):
    return row["source"], row["version"], row.get("page") or 0


def read_rows(release, task):
    return sorted(ds.dataset(release / "jobs" / task / "data").to_table().to_pylist(), key=row_key)


@pytest.mark.parametrize(
    ("task", "finished"),
    [("caption", ["photos/green.png", "photos/red.jpg", "photos/cut.png"]), ("parse", ["documents/done.pdf"])],
)
def test_a_job_folder_knows_its_settings_and_its_finished_inputs(release, task, finished):
    before = read_rows(release, task)
    command = job_command(release, task, finished)
    # With nothing to do, a job needs no cluster.
    result = CliRunner().invoke(cli, command, env={"RAY_ADDRESS": "no such cluster"})
    assert result.exit_code == 0, result.output
    assert as_released(read_rows(release, task), before) == before
    refused = CliRunner().invoke(cli, [*command, "--max-tokens", "7"], env={"RAY_ADDRESS": "no such cluster"})
    assert refused.exit_code == 1
    assert "max_tokens" in refused.output


@pytest.mark.slow
@pytest.mark.parametrize("task", INPUTS)
def test_a_half_done_job_goes_on(release, expected, task):
    stored = {row_key(row) for row in read_rows(release, task)}
    column = RESULT[task]

    def mark(row):
        return row | {column: row[column] + STORED} if row_key(row) in stored and row[column] else row

    output = release / "jobs" / task
    edit_rows(output, mark)
    wanted = sorted(map(mark, expected[task]), key=row_key)
    assert 0 < len(stored) < len(wanted)
    command = [sys.executable, "-m", "graphs.cli", *job_command(release, task, INPUTS[task])]
    subprocess.run(command + (["--export", "txt"] if task == "caption" else []), check=True)

    rows = read_rows(release, task)
    for row in (*rows, *wanted):
        row["blocks"] = json.loads(row.get("blocks") or "null")
        # The mark that keeps red.png apart from red.jpg is a hash of its path, which has moved.
        row["name"] = re.sub(r"-[0-9a-f]{8}\.", "-MARK.", row["name"])
    assert as_released(rows, wanted) == wanted
    counts = json.loads((output / "job.json").read_text())["counts"]
    assert (counts["rows"], counts["failed"]) == (len(wanted), 1)
    if task == "parse":
        assert (output / "markdown/half.md").read_text() == f"red\n\ngreen{STORED}\n\nblue\n"
    else:
        captions = sorted(f"{row['caption']}\n" for row in wanted if row["status"] == "ok")
        assert sorted(path.read_text() for path in output.glob("txt/**/*.txt")) == captions


@pytest.mark.slow
def test_a_home_keeps_its_files_and_finishes_its_batches(release, expected):
    home = release / "home"
    contents = {path.name: path.read_bytes() for path in home.glob("files/*")}
    with closing(sqlite3.connect(home / "triptych.sqlite")) as database, database:
        # The unfinished batches would have expired by now.
        renew = "UPDATE batches SET facts = json_set(facts, '$.expires_at', ?) WHERE active"
        database.execute(renew, [int(time.time()) + 3600])
        database.execute("UPDATE pages SET content = json_set(content, '$.markdown', ?)", [f"red{STORED}"])
    (application,) = yaml.safe_load((release / "serve_config.yaml").read_text())["applications"]
    with serving(application["args"], env={"TRIPTYCH_HOME": str(home), "TRITON_INTERPRET": "0"}) as server:
        graph = Client(server)
        assert graph.http.get("/v1/graph").json()["stages"].keys() >= set(expected["deployments"])
        for route in ("/v1/files", "/v1/batches"):
            listed = {each["id"]: each for each in graph.http.get(route).json()["data"]}
            released = {each["id"]: each for each in expected[route]["data"]}
            assert as_released(listed, released) == released
        assert {name: graph.openai.files.content(name).content for name in contents} == contents

        def responses(batch):
            files = [name for name in (batch.output_file_id, batch.error_file_id) if name]
            lines = [json.loads(line) for name in files for line in graph.openai.files.content(name).iter_lines()]
            return {line["custom_id"]: line["response"] for line in lines}

        for resumed_id, whole_id in expected["resumed"].items():
            eventually(lambda name=resumed_id: graph.openai.batches.retrieve(name).status == "completed", 300)
            resumed = graph.openai.batches.retrieve(resumed_id)
            whole = graph.openai.batches.retrieve(whole_id)
            assert resumed.request_counts == whole.request_counts
            current = responses(resumed)
            wanted = responses(whole)
            assert list(current) == list(wanted)
            if whole.endpoint == "/v1/ocr":
                wanted["line-2"]["body"]["pages"][0]["markdown"] += STORED
            for custom_id, response in wanted.items():
                del response["request_id"]
                # The first line was stored, so it keeps its id. The others are new answers.
                if custom_id != "line-1":
                    response["body"].pop("id", None)
                    response["body"].pop("created", None)
                    response["body"].get("error", {}).pop("message", None)
                    response["body"].get("usage", {}).pop("prompt_tokens_details", None)
            assert as_released(current, wanted) == wanted


def test_a_profile_and_its_traffic_file_give_a_plan(release, monkeypatch):
    # A whole day would take half a minute to simulate.
    monkeypatch.setattr("cluster.planning.simulation.DAY_SECONDS", 600)
    monkeypatch.chdir(release)
    command = "plan traffic.yaml --profile profile.json --config serve_config.yaml --output plan"
    result = CliRunner().invoke(cli, command.split())
    assert result.exit_code == 0, result.output
    (application,) = yaml.safe_load((release / "plan/serve_config.yaml").read_text())["applications"]
    assert application["args"]["pools"]["H100"]["gpus"] >= 1
    assert application["args"]["models"]["colours"]["source"] == str(release / "model")
