"""Jobs on several nodes, under `ray job submit`, which lose a node on the way."""

import json
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import yaml
from ray.cluster_utils import Cluster

from benchmarks.jobs import TRIPTYCH, write_config
from benchmarks.server import free_port
from tests import tiny
from tests.client import eventually
from tests.nodes.rack import environment
from tests.pictures import noise, saved

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

ROWS = 24
# Every process runs this. Each image after the first few waits for the node's death, so the job cannot end before it.
HOLD = """
import os, time
from PIL import Image

seen = set()

def open_when_allowed(file, *args, right=Image.open, **options):
    seen.add(file.getvalue())
    while len(seen) > 8 and not os.path.exists(os.environ["RELEASED"]):
        time.sleep(0.1)
    return right(file, *args, **options)

Image.open = open_when_allowed
"""
PIPELINE = """
from triptych import File

async def describe(models, file: File):
    said = await models["only"].chat([file, "Describe this image."], detail="high", max_tokens=8, temperature=0)
    return said.strip()
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def has_model_actor(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    children = (child.as_dict(["cmdline"])["cmdline"] for child in raylet.children(recursive=True))
    with suppress(psutil.NoSuchProcess):
        return any(re.search("ModelActor|StageHost", " ".join(words or ())) for words in children)


@pytest.mark.parametrize("kind", ["caption", "run"])
def test_each_row_is_there_once(checkpoints, tmp_path, monkeypatch, kind):
    source = checkpoints["smolvlm"]
    output = tmp_path / "out"
    lines = ["id,path"]
    for n in range(ROWS):
        (tmp_path / f"{n}.png").write_bytes(saved(noise(n)))
        lines.append(f"{n:03},{n}.png")
    (tmp_path / "m.csv").write_text("\n".join([*lines, "again,0.png"]))
    (tmp_path / "sitecustomize.py").write_text(HOLD)
    variables = environment(tmp_path)
    variables["PYTHONPATH"] = f"{tmp_path}:{variables['PYTHONPATH']}"
    # The dashboard, which takes the job, starts nine processes.
    variables["RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT"] = "300"
    for name, value in (variables | {"RELEASED": str(tmp_path / "released")}).items():
        monkeypatch.setenv(name, value)
    # Only the two workers have a GPU, which is only a number, so each holds one of the model's two actors.
    model = {"source": str(source), "dtype": "float32", "engine": "native", "placement": "together"}
    config = write_config(tmp_path / "config.yaml", only=model | {"decoder": {"gpus": 1, "min_replicas": 2}})
    document = yaml.safe_load(config.read_text())
    # With more rows at once, the held images would keep the first ones from finishing.
    document["applications"][0]["args"]["pipelines"] = {"describe": {"function": "mine:describe", "max_rows": 2}}
    config.write_text(yaml.safe_dump(document))
    (tmp_path / "mine.py").write_text(PIPELINE)
    command = [*TRIPTYCH, kind, *(["describe"] if kind == "run" else ["--detail", "high", "--max-tokens", 8])]
    command += [tmp_path / "m.csv", "--output", output, "--config", config]

    with ExitStack() as stack:
        port = free_port()
        agent_port = free_port()
        head = {"num_cpus": 0, "node_ip_address": "127.0.0.1", "include_dashboard": True, "dashboard_port": port}
        cluster = Cluster(initialize_head=True, head_node_args=head | {"dashboard_agent_listen_port": agent_port})
        stack.callback(cluster.shutdown)
        workers = [
            cluster.add_node(num_cpus=1, num_gpus=1, node_ip_address="127.0.0.1", dashboard_agent_listen_port=0)
            for _ in range(2)
        ]
        eventually(lambda: is_listening(agent_port), 300)
        submit = [Path(sys.executable).with_name("ray"), "job", "submit", "--address", f"http://127.0.0.1:{port}", "--"]
        log = stack.enter_context((tmp_path / "log").open("w"))
        job = stack.enter_context(subprocess.Popen(list(map(str, submit + command)), stdout=log, stderr=log))
        stack.callback(job.kill)

        def is_under_way():
            assert job.poll() is None, (tmp_path / "log").read_text()
            return any(output.glob("data/*.parquet")) and all(map(has_model_actor, workers))

        eventually(is_under_way, 600)
        assert json.loads((output / "job.json").read_text())["counts"]["rows"] < ROWS
        cluster.remove_node(workers[0], allow_graceful=False)
        (tmp_path / "released").touch()
        assert job.wait(600) == 0, (tmp_path / "log").read_text()

    rows = pq.read_table(output / "data").sort_by("row").to_pylist()
    turns = [[("user", [noise(n), "Describe this image."])] for n in (*range(ROWS), 0)]
    captions = [tiny.reference_answer(source, each, 8)[0].strip() for each in turns]
    results = [json.loads(row["result"]) if kind == "run" else row["caption"] for row in rows]
    assert [row["row"] for row in rows] == list(range(ROWS + 1))
    assert results == captions
