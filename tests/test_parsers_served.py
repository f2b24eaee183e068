"""A parser with a layout stage, and a remote chat model as a parser, through a real graph, a batch and a real job."""

import json
import os

import pyarrow.parquet as pq
import pytest

from benchmarks.jobs import write_config
from benchmarks.pdfs import pdf, prose, text
from benchmarks.server import serving
from tests import parser_outputs as outputs
from tests import tiny_layout, tiny_mrope
from tests.client import Client, eventually
from tests.jobs import triptych
from tests.pictures import data_url, saved
from tests.remote_server import remote_server, says

pytestmark = pytest.mark.slow

ENVIRONMENT = {**os.environ, "TRITON_INTERPRET": "0"}
FILES = {"scan.png": saved(outputs.page((500, 650))), "typed.pdf": pdf([text(prose(0, lines=20))])}
TOKENS = 8


def in_a_batch(client, model, data):
    body = {"model": model, "document": {"document_url": data_url(data)}, "max_tokens": TOKENS}
    line = {"custom_id": "only", "method": "POST", "url": "/v1/ocr", "body": body}
    file = client.openai.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    batches = client.openai.batches
    batch = batches.create(input_file_id=file.id, endpoint="/v1/ocr", completion_window="24h")
    eventually(lambda: batches.retrieve(batch.id).status == "completed")
    result = client.openai.files.content(batches.retrieve(batch.id).output_file_id)
    return json.loads(result.text)["response"]["body"]["pages"]


def test_the_route_a_batch_and_a_job_give_the_same_pages(tmp_path):
    tiny_mrope.write("qwen2_vl", tmp_path / "parser")
    near = {"source": str(tmp_path / "parser"), "dialect": "glm-ocr", "dtype": "float32", "engine": "native"}
    near["layout"] = str(tiny_layout.write(tmp_path / "layout"))
    with remote_server(lambda *_: says(outputs.MARKDOWN)) as (url, _):
        far = {"source": "theirs", "engine": "remote", "url": url, "page_prompt": "Read the page."}
        with serving({"models": {"near": near, "far": far}}, env=ENVIRONMENT) as server:
            client = Client(server)
            pages = {
                name: client.ocr(data, "near", mode=None, max_tokens=TOKENS).json()["pages"]
                for name, data in FILES.items()
            }
            assert pages["scan.png"][0]["tokens"] >= TOKENS
            # The layout stage saw the page that has a text layer too.
            eventually(lambda: client.stage("near-layout")["pages"] >= 2)
            assert in_a_batch(client, "near", FILES["scan.png"]) == pages["scan.png"]
            [page] = client.ocr(FILES["scan.png"], "far").json()["pages"]
            assert page["markdown"].startswith(f"# Tides and landings\n\n{outputs.PROSE}")
            assert in_a_batch(client, "far", FILES["scan.png"]) == [page]

    (tmp_path / "in").mkdir()
    for name, data in FILES.items():
        (tmp_path / "in" / name).write_bytes(data)
    options = ["--config", write_config(tmp_path / "config.yaml", near=near), "--max-tokens", TOKENS]
    triptych("parse", tmp_path / "in", "--output", tmp_path / "out", *options, env=ENVIRONMENT)
    rows = pq.read_table(tmp_path / "out" / "data").to_pylist()
    assert {row["name"]: json.loads(row["blocks"]) for row in rows} == {
        name: page["blocks"] for name, [page] in pages.items()
    }
