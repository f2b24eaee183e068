"""A pipeline's job through ten kills. Each run starts a Ray of its own."""

import json
import subprocess
from contextlib import suppress

import psutil
import pyarrow.parquet as pq
import pytest
import yaml

from benchmarks.jobs import TRIPTYCH
from tests import tiny
from tests.client import eventually
from tests.jobs import triptych
from tests.pictures import noise

ROWS = 220
KILLS = 10
# With two rows at a time, the pause leaves rows for each of the later runs. The last row ends the process that runs it.
MODULE = """
import asyncio, os
from triptych import File, Models

async def describe(models: Models, file: File, number: int) -> dict:
    if number < 0:
        os._exit(1)
    await asyncio.sleep(float(os.environ["PAUSE"]))
    said = await models["vision"].chat([file, "What?"], detail="high", max_tokens=8, temperature=0)
    return {"said": said, "number": number}
"""


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_after_ten_kills_each_row_is_there_once(checkpoints, tmp_path, monkeypatch):
    source = checkpoints["smolvlm"]
    pictures = [noise(seed, (30, 30)) for seed in range(5)]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    (tmp_path / "mine.py").write_text(MODULE)
    (tmp_path / "rows.csv").write_text("file,number\n" + "".join(f"{n % 5}.png,{n}\n" for n in [*range(ROWS), -1]))
    args = {
        "models": {"vision": {"source": str(source), "dtype": "float32", "engine": "native", "placement": "together"}},
        "pipelines": {"describe": {"function": "mine:describe", "max_rows": 2}},
    }
    config = {"applications": [{"import_path": "graphs.app:build", "args": args}]}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    command = ["run", "describe", "rows.csv", "--output", "out", "--config", "config.yaml"]

    def rows_done():
        summary = tmp_path / "out/job.json"
        return json.loads(summary.read_text())["counts"]["rows"] if summary.exists() else 0

    monkeypatch.setenv("PAUSE", "1")
    for _ in range(KILLS):
        before = rows_done()
        with subprocess.Popen([*TRIPTYCH, *command], cwd=tmp_path) as job:
            try:
                eventually(lambda: job.poll() is not None or rows_done() > before, 400)  # noqa: B023
                assert job.poll() is None
            finally:
                children = psutil.Process(job.pid).children(recursive=True)
                job.kill()
        for survivor in psutil.wait_procs(children, timeout=10)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()
    assert rows_done() < ROWS
    monkeypatch.setenv("PAUSE", "0")
    triptych(*command, cwd=tmp_path)

    *rows, crashing = pq.read_table(tmp_path / "out/data").sort_by("row").to_pylist()
    said = [tiny.reference_answer(source, [("user", [picture, "What?"])], 8)[0] for picture in pictures]
    assert [json.loads(row["result"]) for row in rows] == [{"said": said[n % 5], "number": n} for n in range(ROWS)]
    assert crashing["error"] == "pipeline: it crashed its worker."
