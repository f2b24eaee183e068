"""`triptych caption` on a real S3 server, killed and crashed, and the Python API. Each starts a Ray of its own."""

import json
import os
import subprocess
import sys

import boto3
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer
from pyarrow.fs import FileSystem

from benchmarks.jobs import TRIPTYCH, write_config
from tests import tiny
from tests.client import eventually
from tests.clips import scenes, write
from tests.jobs import triptych
from tests.pictures import noise, saved

TOKENS = 8
# Python runs this in every process that has its folder on the path. Slow reads leave time for the kill.
FAULTS = """
import os, time
from PIL import Image

def open_or_crash(file, *args, right=Image.open, **options):
    if file.getvalue() == b"poison":
        os._exit(1)
    time.sleep(float(os.environ["SLOW"]))
    return right(file, *args, **options)

Image.open = open_or_crash
"""


def expected(source, image, prompt="Describe this image."):
    return tiny.reference_answer(source, [("user", [image, prompt])], TOKENS)[0].strip()


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "DEFAULT_REGION": "us-east-1"}
    for key, value in (
        settings | {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "EC2_METADATA_DISABLED": "true"}
    ).items():
        monkeypatch.setenv(f"AWS_{key}", value)
    yield boto3.resource("s3").create_bucket(Bucket="bucket")
    server.stop()


@pytest.mark.slow
def test_killed_and_crashed_on_s3_each_item_has_one_row(checkpoints, bucket, tmp_path):
    source, images = checkpoints["smolvlm"], [noise(seed) for seed in range(30)]
    files = {f"in/{n:02}.png": saved(image) for n, image in enumerate(images)}
    for name, data in (files | {"in/x.mp4": write(scenes(0, 20)), "in/y.png": b"poison", "in/z.png": b"text"}).items():
        bucket.put_object(Key=name, Body=data)
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    config = write_config(
        tmp_path / "config.yaml", vision={"source": str(source), "dtype": "float32", "engine": "native"}
    )
    command = ["caption", "s3://bucket/in", "--output", "s3://bucket/out", "--config", str(config), "--detail", "high"]
    command += ["--max-tokens", str(TOKENS), "--export", "txt"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join((str(tmp_path), *sys.path)), "SLOW": "0"}

    def counts():
        return json.load(bucket.Object("out/job.json").get()["Body"])["counts"]

    with subprocess.Popen([*TRIPTYCH, *command], env=env | {"SLOW": "0.7"}) as first:
        try:
            eventually(lambda: first.poll() is not None or any(bucket.objects.filter(Prefix="out/data")), 200)
            second = subprocess.run([*TRIPTYCH, *command], capture_output=True, text=True)
            assert (second.returncode, "is writing to s3://bucket/out" in second.stderr) == (1, True)
        finally:
            first.kill()
    assert 0 < counts()["rows"] < 30
    assert "31 ok and 2 failed" in triptych(*command, env=env).stdout

    system, path = FileSystem.from_uri("s3://bucket/out/data")
    rows = pq.read_table(path, filesystem=system).sort_by("source").to_pylist()
    assert [(row["source"], row["caption"]) for row in rows[:30]] == [
        (f"s3://bucket/{name}", expected(source, image)) for name, image in zip(files, images, strict=True)
    ]
    assert [row["error"] and row["error"][:40] for row in rows[30:]] == [
        None,
        "media: it crashed its worker.",
        "media: the file is not a readable image ",
    ]
    assert bucket.Object("out/txt/07.txt").get()["Body"].read().decode() == f"{rows[7]['caption']}\n"
    # With nothing to do, it loads no model, and needs no Ray.
    assert "0 are new" in triptych(*command, env=env | {"RAY_ADDRESS": "no such cluster"}).stdout


PROGRAM = """
import json, sys
import ray
from graphs.jobs import caption

config, *files = sys.argv[1:]
ray.init("local", include_dashboard=False, num_gpus=1)
rows = [{"id": n, "bytes": open(file, "rb").read(), "prompt": "and?" if n else None} for n, file in enumerate(files)]
dataset = ray.data.from_items(rows, override_num_blocks=1)
caption(dataset, "on-gpu", config=config)  # Ray checks a pipeline as it is built. This one is not run.
out = caption(dataset, config=config, detail="high", max_tokens=8)
print(json.dumps(sorted((row["id"], row["status"], row["caption"]) for row in out.take_all())))
"""


@pytest.mark.slow
def test_the_python_api_keeps_other_columns_and_takes_a_prompt_a_row(checkpoints, tmp_path):
    source = checkpoints["idefics3"]
    model = {"source": str(source), "dtype": "float32", "engine": "native", "placement": "together"}
    for name, data in enumerate((saved(noise(0)), saved(noise(1)), b"")):
        (tmp_path / str(name)).write_bytes(data)
    models = {"vision": model | {"decoder": {"gpus": 0}}, "on-gpu": model}
    arguments = write_config(tmp_path / "config.yaml", **models), *(tmp_path / str(name) for name in range(3))
    result = subprocess.run([sys.executable, "-c", PROGRAM, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == [
        [0, "ok", expected(source, noise(0))],
        [1, "ok", expected(source, noise(1), "and?")],
        [2, "failed", None],
    ]
