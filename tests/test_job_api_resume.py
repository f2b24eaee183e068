"""The Python API with an output folder, on a model that reads only text and on documents that need no model."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.jobs import write_config
from tests import tiny

PROGRAM = """
import json, sys
import ray
from graphs.jobs import caption, parse
from graphs.ray_start import start_ray

config, output = sys.argv[1:]
start_ray()
rows = [{"id": n, "topic": topic} for n, topic in enumerate(["cats", "dogs", "cats"])]
options = {"config": config, "prompt": "Tell of {topic}.", "max_tokens": 8}
for some in (rows, rows[:0:-1]):
    result = caption(ray.data.from_items(some), output=f"{output}/captions", **options)
    print(json.dumps(sorted((row["row"], row["id"], row["caption"]) for row in result.take_all())))
lazy = caption(ray.data.from_items(rows), **options)
print(json.dumps(sorted((row["id"], row["caption"]) for row in lazy.take_all())))
files = ray.data.from_items([{"path": "notes.md", "bytes": b"# Notes"}])
for _ in range(2):
    pages = parse(files, mode="text", output=f"{output}/pages")
print(json.dumps([row["markdown"] for row in pages.take_all()]))
"""


@pytest.mark.slow
def test_it_resumes_and_returns_a_row_for_each_of_the_datasets(checkpoints, tmp_path):
    source = checkpoints["llama"]
    config = write_config(
        tmp_path / "config.yaml", only={"source": str(source), "dtype": "float32", "engine": "native"}
    )
    # Ray would run its workers at a low priority, and a busy machine would starve them.
    env = os.environ | {"RAY_worker_niceness": "0"}
    result = subprocess.run([sys.executable, "-c", PROGRAM, config, tmp_path], capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    cats, dogs = (tiny.reference_answer(source, [("user", [f"Tell of {n}."])], 8)[0].strip() for n in ("cats", "dogs"))
    assert [json.loads(line) for line in lines if line.startswith(("[[", '["'))] == [
        [[0, 0, cats], [1, 1, dogs], [2, 2, cats]],
        [[0, 2, cats], [1, 1, dogs]],
        [[0, cats], [1, dogs], [2, cats]],
        ["# Notes"],
    ]
    assert [line.rpartition("of which ")[2][0] for line in lines if "are new" in line] == ["3", "0", "1", "0"]
    assert (tmp_path / "pages/markdown/notes.md").read_text() == "# Notes\n"
