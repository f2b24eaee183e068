"""Both job commands on tiny checkpoints, as a user runs them. Each is stopped by an outage, and then resumed."""

import subprocess

import pyarrow.parquet as pq
import pytest

from benchmarks.jobs import TRIPTYCH, write_config
from benchmarks.pdfs import pdf, text
from tests import tiny
from tests.documents import locked, numbered
from tests.pictures import noise, saved
from tests.servers import reply, s3_server, web_server
from triptych.jobs import storage

pytestmark = pytest.mark.slow


def run(*arguments):
    return subprocess.run([*TRIPTYCH, *map(str, arguments)], capture_output=True, text=True)


def messages(result):
    """What it wrote to stderr, apart from progress."""
    lines = result.stderr.splitlines()
    print(result.stderr)
    return [line for line in lines if not line.endswith(" s left") and not line.startswith("Ray is slow")]


def config(folder, source):
    model = {"source": str(source), "dtype": "float32", "engine": "native", "placement": "together"}
    return write_config(folder / "config.yaml", only=model)


def rows(output):
    tables = (pq.read_table(storage.open_file(f"{output}/data/{n}")) for n in storage.files_under(f"{output}/data"))
    return [row for table in tables for row in table.to_pylist()]


def test_caption_stops_when_s3_denies_a_read_and_then_goes_on(checkpoints, tmp_path, monkeypatch):
    source = checkpoints["smolvlm"]
    images = [noise(seed) for seed in range(4)]
    with s3_server(monkeypatch) as s3:
        for n, image in enumerate(images):
            s3.put(f"in/{n}.png", saved(image))
        output = f"{s3.uri}/out"
        command = ["caption", f"{s3.uri}/in", "--output", output, "--config", config(tmp_path, source)]
        command += ["--detail", "high", "--max-tokens", 8, "--export", "txt"]

        s3.fault = lambda method, key: key == "in/3.png" and (403, "AccessDenied")
        stopped = run(*command)
        assert stopped.returncode == 1
        [line] = messages(stopped)
        assert line.startswith(f"Error: cannot read {s3.uri}/in/3.png") and "ACCESS_DENIED" in line
        assert [row for row in rows(output) if row["status"] != "ok"] == []

        s3.fault = lambda method, key: None
        s3.put("in/text.png", b"no image")
        resumed = run(*command)
        assert (resumed.returncode, messages(resumed)) == (0, [])
        assert "4 ok and 1 failed" in resumed.stdout
        for n, image in enumerate(images):
            caption = tiny.reference_answer(source, [("user", [image, "Describe this image."])], 8)[0].strip()
            assert storage.read(f"{output}/txt/{n}.txt").decode() == f"{caption}\n"


def test_parse_leaves_the_urls_of_a_server_that_is_down_for_the_next_run(nemotron, tmp_path):
    down = {"/late.pdf", "/never.pdf"}
    output = tmp_path / "out"
    (tmp_path / "two.pdf").write_bytes(two := numbered(2))
    (tmp_path / "blank.pdf").write_bytes(pdf([""]))
    (tmp_path / "locked.pdf").write_bytes(locked(numbered(1), "x"))
    with web_server(lambda target, _: reply(503, Retry_After=3600) if target in down else reply(body=two)) as (url, _):
        (tmp_path / "list.txt").write_text(f"two.pdf\nblank.pdf\nlocked.pdf\n{url}/late.pdf\n{url}/never.pdf\n")
        command = ["parse", tmp_path / "list.txt", "--output", output, "--config", config(tmp_path, nemotron)]
        command += ["--max-tokens", 300]

        stopped = run(*command)
        assert stopped.returncode == 1
        [line] = messages(stopped)
        assert line.startswith("Error: could not reach 2 of the URLs") and "HTTP 503" in line
        assert "3 ok and 1 failed" in stopped.stdout

        down.remove("/late.pdf")
        resumed = run(*command, "--skip-unreachable")
        assert (resumed.returncode, messages(resumed)) == (0, [])

    assert len(found := rows(output)) == 7
    assert {(row["name"], row["page"]): row["error"] and row["error"].split(":")[0] for row in found} == {
        **dict.fromkeys([("two.pdf", 0), ("two.pdf", 1), ("late.pdf", 0), ("late.pdf", 1), ("blank.pdf", 0)]),
        ("locked.pdf", None): "media",
        ("never.pdf", None): "network",
    }
    markdown = {file.stem: file.read_bytes().strip() for file in (output / "markdown").iterdir()}
    assert markdown == {"two": markdown["two"], "late": markdown["two"], "blank": b""}
    assert markdown["two"]


def test_a_text_job_needs_no_model_and_goes_on_in_its_own_mode(tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf([text([f"Page {n} is here."]) for n in range(20)]))
    output = tmp_path / "out"
    missing = config(tmp_path, tmp_path / "no such model")
    command = ["parse", tmp_path / "a.pdf", "--output", output, "--config", missing]
    assert run(*command, "--mode", "text").returncode == 0
    assert (output / "markdown/a.md").read_text() == "\n\n".join(f"Page {n} is here." for n in range(20)) + "\n"
    assert run(*command).returncode == 0
