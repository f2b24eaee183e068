"""`triptych parse`, against /v1/ocr."""

import json

import pyarrow.parquet as pq
import pytest

from benchmarks.jobs import write_config
from benchmarks.pdfs import pdf
from tests.core.test_nemotron import PAGES
from tests.documents import locked, numbered
from tests.jobs import triptych
from tests.pictures import saved
from tests.pipeline import EAGER


@pytest.mark.slow
def test_nemotron_as_a_job_gives_what_the_route_gives(graph, nemotron, engine, tmp_path):
    files = {
        "long.pdf": numbered(12),
        "scan.tif": saved(PAGES[0], "TIFF", save_all=True, append_images=PAGES[1:]),
        "blank.pdf": pdf([""]),
        "a/long.pdf": numbered(2),
        "locked.pdf": locked(numbered(1), "x"),
    }
    for name, data in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    model = {"source": str(nemotron), "dtype": "float32", "engine": engine, "placement": "together"}
    config = write_config(
        tmp_path / "config.yaml", only=model | {"decoder": {"vllm": EAGER if engine == "vllm" else {}}}
    )
    result = triptych("parse", tmp_path / "in", "--output", tmp_path / "out", "--config", config, "--max-tokens", 300)
    assert f"{15 + len(PAGES)} ok and 1 failed" in result.stdout
    assert len(result.stderr.splitlines()) < 5

    rows = pq.read_table(tmp_path / "out" / "data").sort_by("page").to_pylist()
    assert [(row["page"], "password" in row["error"]) for row in rows if row["name"] == "locked.pdf"] == [(None, True)]
    del files["locked.pdf"]
    for name, data in files.items():
        pages = graph.ocr(data, mode=None, max_tokens=300).json()["pages"]
        ours = [
            (r["page"], r["markdown"], r["page_status"], json.loads(r["blocks"])) for r in rows if r["name"] == name
        ]
        assert ours == [(page["index"], page["markdown"], page["status"], page["blocks"]) for page in pages]
        whole = "\n\n".join(page["markdown"] for page in pages if page["markdown"])
        assert (tmp_path / "out" / "markdown" / name).with_suffix(".md").read_bytes().decode() == f"{whole}\n"
    assert any(row["markdown"] for row in rows)
