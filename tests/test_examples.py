"""The guides' examples on published weights, as routes and as jobs."""

import datetime
import json
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import yaml

from benchmarks.server import serving
from tests import example_inputs as given
from tests.client import Client
from tests.jobs import triptych
from tests.manual import ROOT, examples
from tests.pictures import data_url, noise

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(ROOT / "examples/pipelines", tmp_path_factory.mktemp("examples"), dirs_exist_ok=True)


@pytest.fixture(scope="module")
def post(folder):
    args = yaml.safe_load((folder / "config.yaml").read_text())["applications"][0]["args"]
    with serving(args | {"code_folder": str(folder)}) as server:
        http = Client(server).http
        yield lambda name, **body: http.post(f"/v1/pipelines/{name}", json=body).raise_for_status().json()


def run(folder, name, files, *options):
    """Each row's result, by its file's name."""
    inputs = folder / f"{name} inputs"
    inputs.mkdir()
    for file, data in files.items():
        (inputs / file).write_bytes(data)
    given_as = inputs / "rows.csv" if "rows.csv" in files else inputs
    command = ["run", name, given_as, "--output", name, "--config", "config.yaml", "--export", "jsonl", *options]
    triptych(*command, cwd=folder)
    rows = [json.loads(line) for line in (folder / name / "results.jsonl").read_text().splitlines()]
    assert [row["error"] for row in rows] == [None] * len(files)
    return {row["name"]: row["result"] for row in rows}


def test_documents_are_indexed_and_a_question_is_answered_with_its_source(folder, post):
    files = {name: given.document(pages) for name, pages in given.DOCUMENTS.items()}
    for name, passages in run(folder, "index", files).items():
        served = post("index", file={"url": data_url(files[name]), "name": name})
        assert len(passages) == len(given.DOCUMENTS[name])
        for ours, theirs in zip(passages, served, strict=True):
            # A vector's last bits depend on the other texts in its batch.
            assert ours == theirs | {"vector": pytest.approx(theirs["vector"], abs=1e-5)}

    answer = post("ask", question=given.QUESTION)
    assert "28 days" in answer["answer"]
    assert (answer["citations"][0]["document"], answer["citations"][0]["pages"]) == ("handbook.pdf", [2])
    assert list(run(folder, "ask", {"rows.csv": f"question\n{given.QUESTION}\n".encode()}).values()) == [answer]


def test_invoices_become_a_typed_table(folder, post):
    files = {name: given.invoice(**fields) for name, fields in given.INVOICES.items()}
    expected = {name: fields | {"unverified": []} for name, fields in given.INVOICES.items()}
    assert run(folder, "invoice", files, "--export", "parquet") == expected
    assert {name: post("invoice", file=data_url(data)) for name, data in files.items()} == expected
    first = pq.read_table(folder / "invoice/results.parquet").sort_by("name").to_pylist()[0]
    assert (first["date"], first["total"]) == (datetime.date(2026, 3, 14), 412.5)


def test_a_video_gets_a_transcript_and_a_description_of_each_scene(folder, post):
    video = given.video()
    result = post("scenes", video=data_url(video))
    assert run(folder, "scenes", {"shapes.mkv": video}) == {"shapes.mkv": result}
    assert [scene["start"] for scene in result["scenes"]] == [0, given.SCENE_SECONDS]
    for scene, (colour, words) in zip(result["scenes"], given.SCENES, strict=True):
        assert colour in scene["description"].lower()
        assert words.split()[-1].strip(".") in scene["speech"].lower()


def test_the_manuals_first_pipeline_passes_the_manuals_test(tmp_path):
    labels, _, test = examples("python", "pipelines")
    (tmp_path / "labels.py").write_text(labels)
    (tmp_path / "test_labels.py").write_text(test)
    (tmp_path / "config.yaml").write_text(examples("yaml", "pipelines")[0])
    noise(0).save(tmp_path / "sign.jpg")
    command = [sys.executable, "-m", "pytest", "--asyncio-mode", "auto"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in result.stdout, result.stdout
