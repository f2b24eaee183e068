"""A remote model with a slash in its name, through a real graph and a real job, in front of a mock."""

import json
import os
import subprocess
import sys

import openai
import pyarrow.parquet as pq
import pytest
import yaml

from benchmarks.server import serving
from tests.client import Client, eventually
from tests.pictures import noise
from tests.remote_server import refuses, remote_server, says

pytestmark = pytest.mark.slow

KEY = "made-up-for-this-test"
ENVIRONMENT = {**os.environ, "FAR_KEY": KEY, "TRITON_INTERPRET": "0"}


def args(url):
    model = {"source": "theirs", "engine": "remote", "url": url, "api_key_env": "FAR_KEY", "aliases": ["vision"]}
    return {"models": {"org/far": model}}


def answer(body, _):
    text = json.dumps(body)
    if "refuse" in text:
        return refuses(400, "too rude")
    return says("a ", "cat")[: 3 if '"cut"' in text else None]


def test_routes_and_a_batch():
    with remote_server(answer) as (url, requests), serving(args(url), env=ENVIRONMENT) as server:
        client = Client(server)
        for name in ("org/far", "vision"):
            reply = client.ask(name, [("user", [noise(1), "What is it?"])])
            assert (reply.model, reply.choices[0].message.content, reply.usage.total_tokens) == (name, "a cat", 9)
            assert client.openai.models.retrieve(name).id == name
        assert requests[0].headers["Authorization"] == f"Bearer {KEY}"
        *_, last = client.ask("vision", [("user", ["Hi"])], stream=True, stream_options={"include_usage": True})
        assert last.usage.prompt_tokens == 7
        with pytest.raises(openai.APIError, match="mid-answer"):
            list(client.ask("vision", [("user", ["cut"])], stream=True))

        lines = [
            {"custom_id": text, "method": "POST", "url": "/v1/chat/completions"}
            | {"body": {"model": "vision", "messages": [{"role": "user", "content": text}]}}
            for text in ("fine", "refuse")
        ]
        file = client.openai.files.create(
            file=("in.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch"
        )
        batches = client.openai.batches
        batch = batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
        eventually(lambda: batches.retrieve(batch.id).status == "completed")
        counts = batches.retrieve(batch.id).request_counts
        assert (counts.completed, counts.failed) == (1, 1)

        stage = client.stage("org--far-decoder")
        assert (stage["engine"], stage["model"], stage["gpus"], stage["requests"]) == ("remote", "org/far", 0, 6)
        assert KEY not in client.http.get("/v1/graph").text + server.log.read_text()


def test_a_job_stops_in_an_outage_and_then_resumes(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(3):
        noise(number).save(tmp_path / "in" / f"{number}.png")
    replies = [refuses(401)]
    with remote_server(lambda *_: replies[0]) as (url, _):
        config = tmp_path / "config.yaml"
        config.write_text(yaml.dump({"applications": [{"import_path": "graphs.app:build", "args": args(url)}]}))
        command = [sys.executable, "-m", "graphs.cli", "caption", tmp_path / "in", "--output", tmp_path / "out"]
        command += ["--config", config]
        stopped = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=400)
        assert stopped.returncode and "refused the key" in stopped.stderr, stopped.stderr
        replies[0] = says("a cat")
        subprocess.run(command, env=ENVIRONMENT, check=True, timeout=400)
    rows = [row for file in (tmp_path / "out").rglob("*.parquet") for row in pq.read_table(file).to_pylist()]
    assert [(row["status"], row["caption"]) for row in rows] == [("ok", "a cat")] * 3
    assert not [file for file in (tmp_path / "out").rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
