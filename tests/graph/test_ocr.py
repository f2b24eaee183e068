"""/v1/ocr on the small Nemotron checkpoint, and PDFs in chat."""

import base64
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.pdfs import pdf, text
from tests import tiny, tiny_parse
from tests.client import at_once, eventually, messages, summary
from tests.core.test_annotations import FORMAT
from tests.core.test_nemotron import GOLDEN, PAGES
from tests.documents import SMALL, document, locked, numbered
from tests.graph.conftest import KEY
from tests.pictures import data_url, saved
from tests.pipeline import PAGES as SOURCE
from triptych.models.nemotron_parse import output as nemotron
from triptych.text import markdown
from triptych.types import PageRef

FORCED = {"max_tokens": 60, "ignore_eos": True}


def test_nemotron_reads_a_tiffs_pages_as_the_reference_does(graph, request, engine):
    reply = graph.ocr(saved(PAGES[0], "TIFF", save_all=True, append_images=PAGES[1:]), **FORCED)
    pages = reply.json()["pages"]
    expected = [nemotron.read(tiny_parse.greedy(request.getfixturevalue("nemotron"), rows, 60)) for rows in GOLDEN]
    texts = [[markdown.block_markdown(b) for b in blocks if b.label != "picture"] for blocks in expected]
    assert any(texts)
    assert [[b["content"] for b in page["blocks"] if b["type"] != "image"] for page in pages] == texts
    assert [(p["dimensions"]["height"], p["dimensions"]["width"]) for p in pages] == tiny_parse.SIZES
    assert {(page["status"], page["tokens"]) for page in pages} == {("truncated", 60)}
    assert [part.partition(";")[0] for part in reply.headers["server-timing"].split(", ")] == [
        "media",
        "encoder",
        "decoder",
    ]
    assert graph.stage("parse-decoder")["engine"] == engine


def test_a_stream_has_the_same_pages_and_nothing_is_encoded_twice(graph):
    data, options = numbered(50), {"pages": "30-35", **FORCED}
    whole, encoded = graph.ocr(data, **options).json(), graph.stage("parse-decoder")["encoded"]
    *events, done = graph.ocr(data, stream=True, **options).text.strip().split("\n\n")
    replies = [json.loads(event.removeprefix("data: ")) for event in events]
    assert ([reply["pages"][0] for reply in replies], done) == (whole["pages"], "data: [DONE]")
    assert [page["index"] for page in whole["pages"]] == list(range(30, 36))
    assert whole["usage_info"] == {"pages_processed": 6, "pages_total": 6, "doc_size_bytes": len(data)}
    assert whole["pages"][0]["dimensions"] == {"dpi": 150, "width": 417, "height": 334}
    assert graph.stage("parse-decoder")["encoded"] == encoded


def test_sixteen_documents_at_once_equal_one_at_a_time(graph):
    def parse(count):
        return graph.ocr(numbered(count), pages=[count - 1], **FORCED).json()["pages"]

    assert at_once(parse, range(1, 17)) == [
        graph.ocr(numbered(17), pages=[n], **FORCED).json()["pages"] for n in range(16)
    ]


def test_a_password_opens_a_document_and_is_in_no_log(graph):
    data = locked(numbered(1), "a-rare-password")
    assert (
        graph.ocr(data, password="a-rare-password", **FORCED).json()["pages"]
        == graph.ocr(numbered(1), **FORCED).json()["pages"]
    )
    for password in (None, "a-rare-mistake"):
        error = graph.ocr(data, password=password).json()["error"]
        assert (error["code"], "a-rare" in error["message"]) == ("password_required", False)
    eventually(lambda: "Logs are in " in graph.server.log.read_text())
    logs = Path(graph.server.log.read_text().partition("Logs are in ")[2].split()[0]).parent
    files = [graph.server.log, *(path for path in logs.rglob("*") if path.is_file())]
    assert len(files) > 10 and not [path for path in files if b"a-rare-" in path.read_bytes()]


def test_a_disconnect_stops_a_long_document(graph):
    body = {
        "model": "parse",
        "document": {"document_url": data_url(numbered(290, (201, 160)))},
        "stream": True,
        "mode": "model",
        **FORCED,
    }
    before = graph.stage("media")["decoded"]
    with graph.http.stream("POST", "/v1/ocr", json=body) as response:
        assert response.status_code == 200
    graph.wait_until_idle("parse-decoder")
    time.sleep(1)
    drawn = graph.stage("media")["decoded"]
    time.sleep(1)
    # Pages are planned ahead by twice the room in the stages, and rendered ahead by that room. Both steps count.
    assert graph.stage("media")["decoded"] == drawn < before + 160 + 80
    assert graph.ocr(pdf([""], SMALL)).json()["pages"][0]["status"] == "blank"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("data", "options", "param", "cause"),
    [
        (numbered(3), {"pages": [3]}, "pages", "no page 3; this document's are 0 to 2"),
        (numbered(3), {"pages": "0-999999999"}, "pages", "no page 999999999"),
        (numbered(3), {"pages": [-1]}, "pages", "whole numbers from 0"),
        (numbered(3), {"pages": []}, "pages", "give a list"),
        (numbered(3), {"model": "vision"}, "model", "does not parse pages"),
        (numbered(3), {"document_annotation_prompt": "x"}, "document_annotation_prompt", "needs a"),
        (numbered(301), {}, "document.document_url", "more than 300 pages"),
        (numbered(3)[:500], {}, "document.document_url", "cut off"),
        (b"", {}, "document.document_url", "empty"),
    ],
    ids=range(9),
)
def test_refusals_name_the_part_and_the_cause(graph, data, options, param, cause, stream):
    response = graph.ocr(data, stream=stream, **options)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert cause in response.json()["error"]["message"]


def test_by_default_a_text_page_reaches_no_model_and_a_scan_does(graph):
    encoded = graph.stage("parse-decoder")["encoded"]
    reply = graph.ocr(pdf([text(["Invoice 4711 is due on 2026-03-01."])]), mode=None)
    (page,) = reply.json()["pages"]
    assert (page["markdown"], page["status"], page["tokens"]) == ("Invoice 4711 is due on 2026-03-01.", "ok", 0)
    assert [block["source"] for block in page["blocks"]] == ["text_layer"]
    scan = saved(PAGES[0])
    assert graph.ocr(scan, mode="text").json()["pages"][0]["status"] == "incomplete"
    assert graph.stage("parse-decoder")["encoded"] == encoded
    by_default, by_model = (graph.ocr(scan, mode=mode, **FORCED).json()["pages"] for mode in (None, "model"))
    assert by_default == by_model


def test_the_example_works(graph, tmp_path):
    (path := tmp_path / "blank.pdf").write_bytes(pdf(["", ""], SMALL))
    command = [sys.executable, Path(__file__).parents[2] / "examples/parse.py", path, "--url", graph.server.url]
    result = subprocess.run(command, env={**os.environ, "TRIPTYCH_API_KEY": KEY}, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "Page 0: blank\nPage 1: blank\n")


def test_a_parser_without_a_chat_template_says_where_to_go(graph):
    assert "/v1/ocr" in graph.post(model="parse", messages=messages([("user", ["hi"])])).json()["error"]["message"]


@pytest.mark.parametrize("spell", [data_url, lambda data: base64.b64encode(data).decode()], ids=["url", "base64"])
def test_a_pdf_in_chat_is_its_pages_as_images(graph, checkpoints, spell):
    def ask(data):
        content = [
            {"type": "file", "file": {"filename": "a.pdf", "file_data": spell(data)}},
            {"type": "text", "text": "hi"},
        ]
        return {"model": "vision", "messages": [{"role": "user", "content": content}], "max_tokens": 16}

    pages = [SOURCE.render(PageRef(document(numbered(2)), index), 144)[0] for index in range(2)]
    expected = tiny.reference_answer(checkpoints["smolvlm"], [("user", [*pages, "hi"])], 16)
    assert summary(graph.openai.chat.completions.create(**ask(numbered(2)))) == expected
    assert "9 images or pages" in graph.post(**ask(numbered(9))).json()["error"]["message"]
    assert graph.post(**ask(b"%PDF-1.7")).json()["error"]["param"] == "messages[0].content[0].file"


def test_a_streamed_document_ends_with_its_chunks_and_a_chat_models_annotation(graph):
    data = pdf([text(["Harbour report"])])
    options = {"mode": "text", "include_document": True, "chunking": {}, "document_annotation_format": FORMAT}
    whole = graph.ocr(data, model="mistral-ocr-latest", **options).json()
    assert (whole["model"], whole["document"]["markdown"], whole["chunks"][0]["pages"]) == (
        "parse",
        "Harbour report",
        [0],
    )
    assert json.loads(whole["document_annotation"]) == {"town": "Harbour report", "other": "Atlantis"}
    assert [each["found"] for each in whole["document_annotation_citations"]] == [True, False]
    lines = graph.ocr(data, stream=True, **options).text.split("\n\n")
    _, chunks, document, annotation = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
    assert chunks | document | annotation == whole | {"pages": []}
