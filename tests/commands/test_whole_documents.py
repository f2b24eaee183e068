"""A folder of mixed files through `triptych parse` and `graphs.jobs.parse`, with every export."""

import json
import re
import subprocess
import sys
from urllib.parse import unquote

import pyarrow.parquet as pq
import pypdfium2
import pytest

from benchmarks.jobs import write_config
from tests.core.test_annotations import SCHEMA, with_picture
from tests.core.test_nemotron import PAGES
from tests.core.test_whole_document import report
from tests.jobs import triptych
from tests.pictures import saved

pytestmark = pytest.mark.slow

PROGRAM = """
import json, sys, ray
from graphs.jobs import parse
inputs, config, schema, output = sys.argv[1:]
ray.init("local", include_dashboard=False)
files = ray.data.read_binary_files(inputs, include_paths=True)
exports = {"chunk_tokens": 100, "schema": json.loads(schema), "searchable_pdf": True}
parse(files, config=config, column="bytes", mode="text", **exports).write_parquet(output)
"""


@pytest.fixture
def config(checkpoints, nemotron, tmp_path):
    files = {"report.pdf": report(), "figure.pdf": with_picture(), "scan.png": saved(PAGES[0])}
    files |= {"stock.csv": b"Item,Count\nRope,4\n", "notes.xyz": b"?"}
    (tmp_path / "in").mkdir()
    for name, data in files.items():
        (tmp_path / "in" / name).write_bytes(data)
    settings = {"dtype": "float32", "engine": "native", "placement": "together"}
    models = {"parse": nemotron, "writer": checkpoints["smolvlm"]}
    return write_config(
        tmp_path / "c.yaml", **{name: {"source": str(path), **settings} for name, path in models.items()}
    )


def test_the_command_writes_each_export_and_adds_one_without_parsing_again(config, tmp_path):
    out = tmp_path / "out"
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    command = ["parse", tmp_path / "in", "--output", out, "--config", config, "--max-tokens", 60]
    result = triptych(*command, "--searchable-pdf", "--describe-figures", "--schema", tmp_path / "schema.json")
    assert "6 ok and 0 failed" in result.stdout and "notes.xyz" in result.stdout and "not made" not in result.stdout
    assert json.loads((out / "skipped.jsonl").read_text())["reason"] == "parse takes no .xyz files from a folder"
    assert (out / "markdown/report.md").read_text().count("| Item | Count |") == 1
    assert "| Rope | 4 |" in (out / "markdown/stock.md").read_text()
    link = re.findall(r"]\((figure\.figures/.*)\)", (out / "markdown/figure.md").read_text())[-1]
    assert (out / "markdown" / unquote(link)).read_bytes().startswith(b"\xff\xd8")
    assert json.loads((out / "outline/figure.json").read_text())["figures"][0]["image_annotation"]
    assert sorted(path.stem for path in (out / "searchable").iterdir()) == ["figure", "report", "scan"]

    assert "of which 0 are new" in triptych(*command, "--chunk-tokens", 100).stdout
    assert len((out / "chunks/report.jsonl").read_text().splitlines()) > 5
    assert json.loads((out / "annotations/report.json").read_text())["citations"][0]["pages"] == [0]


def test_the_function_gives_a_row_for_each_document(config, tmp_path):
    arguments = [tmp_path / "in", config, json.dumps(SCHEMA), tmp_path / "out"]
    subprocess.run([sys.executable, "-c", PROGRAM, *arguments], check=True, timeout=600)
    rows = {row["path"].rpartition("/")[2]: row for row in pq.read_table(tmp_path / "out").to_pylist()}
    assert (len(rows), [name for name, row in rows.items() if row["error"]]) == (5, ["notes.xyz"])
    row = rows["report.pdf"]
    assert (row["markdown"].count("| Item | Count |"), len(pypdfium2.PdfDocument(row["searchable_pdf"]))) == (1, 3)
    assert json.loads(row["chunks"])[-1]["headings"] == ["Harbour report", "Method"]
    assert [each["found"] for each in json.loads(row["citations"])] == [True, False]
    assert "| Rope | 4 |" in rows["stock.csv"]["markdown"] and len(rows["figure.pdf"]["images"]) == 1
