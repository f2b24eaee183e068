"""A user's pipelines on tiny models: as routes, in the Batch API, and under `triptych run`."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from benchmarks.server import serving
from tests import tiny, user_pipelines
from tests.client import Client, eventually
from tests.jobs import triptych
from tests.pictures import data_url, noise, saved

pytestmark = pytest.mark.slow

PICTURES = [noise(seed, (40, 30)) for seed in range(3)]
URLS = [data_url(saved(picture)) for picture in PICTURES]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The user's module is here, and so is on no path but the config's."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copy(user_pipelines.__file__, folder / "mine.py")
    return folder


@pytest.fixture(scope="module")
def args(checkpoints):
    return {
        "models": {"vision": {"source": str(checkpoints["smolvlm"]), "dtype": "float32", "engine": "native"}},
        "stages": {"lengths": {"source": "mine:Lengths", "min_replicas": 0}},
        "pipelines": {name: f"mine:{name}" for name in ("label", "story", "endless")},
    }


@pytest.fixture(scope="module")
def graph(args, folder):
    with serving(args | {"code_folder": str(folder), "limits": {"max_requests": 4}}) as server:
        yield Client(server)


@pytest.fixture(scope="module")
def said(checkpoints):
    turns = [[("user", [picture, "What is it?"])] for picture in PICTURES]
    return [tiny.reference_answer(checkpoints["smolvlm"], each, 8, do_image_splitting=False)[0] for each in turns]


def post(graph, name, headers=None, timeout=300, **body):
    return graph.http.post(f"/v1/pipelines/{name}", json=body, headers=headers, timeout=timeout)


def events(reply):
    return [line.removeprefix("data: ") for line in reply.text.splitlines() if line]


def logs(graph):
    folder = graph.server.log.read_text().partition("Logs are in ")[2].split()[0]
    return "".join(path.read_text() for path in Path(folder).glob("replica_*-pipeline_*.log"))


def test_a_route_wakes_its_stage_answers_as_transformers_does_and_shares_the_cache(graph, said):
    health = graph.http.get("/health").json()
    assert (health["models"]["lengths"], health["pipelines"]["label"]) == ("idle", "ready")
    expected = {"said": said[0], "category": "cats", "letters": 4, "copies": 1}
    assert post(graph, "label", file=URLS[0], category="cats").json() == expected
    encoded = graph.stage("vision-encoder")["encoded"]
    graph.ask("vision", [("user", [PICTURES[0], "And now?"])], "low")
    assert graph.stage("vision-encoder")["encoded"] == encoded == 1


def test_the_signature_gives_the_route_its_validation_and_its_schema(graph):
    for body, param in [({}, "file"), ({"file": URLS[0], "copies": 0}, "copies"), ({"file": "a.png"}, "file")]:
        reply = post(graph, "label", **body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert post(graph, "label", file=URLS[0], category="refuse").status_code == 400
    assert "The pipelines are: endless, label, story" in post(graph, "lable").json()["error"]["message"]
    route = graph.http.get("/openapi.json").json()["paths"]["/v1/pipelines/label"]["post"]
    assert route["description"] == "Says what a picture shows."
    assert route["requestBody"]["content"]["application/json"]["schema"]["required"] == ["file"]
    assert "letters" in route["responses"]["200"]["content"]["application/json"]["schema"]["properties"]


@pytest.mark.parametrize(("category", "cause"), [("raise", "a bug"), ("raise in the stage", "no such length")])
def test_an_exception_is_one_error_with_the_requests_id(graph, category, cause):
    name = category.replace(" ", "-")
    reply = post(graph, "label", {"X-Request-Id": name}, file=URLS[0], category=category)
    assert (reply.status_code, reply.headers["x-request-id"]) == (500, name)
    assert f"failed on request {name}: " in reply.json()["error"]["message"]
    assert cause in reply.json()["error"]["message"]
    eventually(lambda: f"failed on request {name}\nTraceback" in logs(graph))


def test_events_stream_and_a_late_exception_is_the_last_of_them(graph):
    *pieces, done = events(post(graph, "story", topic="Once"))
    expected = graph.ask("vision", [("user", ["Once"])], max_tokens=8, temperature=0).choices[0].message.content
    assert ("".join(json.loads(piece)["text"] for piece in pieces), done) == (expected, "[DONE]")
    assert (
        json.loads(events(post(graph, "story", topic="Once", then="raise"))[-1])["error"]["code"] == "pipeline_failed"
    )


def test_a_blocking_function_stalls_nothing_else_and_its_requests_are_limited(graph, said, tmp_path):
    with ThreadPoolExecutor(5) as pool:
        try:
            blocked = [pool.submit(post, graph, "endless", block_until=str(tmp_path / "go")) for _ in range(5)]
            eventually((tmp_path / "go.begun").exists)
            eventually(lambda: any(reply.done() for reply in blocked))
            assert graph.http.get("/health").json()["status"] == "ok"
            assert post(graph, "label", file=URLS[1]).json()["said"] == said[1]
        finally:
            (tmp_path / "go").touch()
    assert sorted(reply.result().status_code for reply in blocked) == [200, 200, 200, 200, 429]


def test_a_disconnect_cancels_the_functions_calls(graph):
    before = graph.stage("vision-decoder")["requests"]
    request = b"POST /v1/pipelines/endless HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{}"
    with socket.create_connection(("127.0.0.1", httpx.URL(graph.server.url).port)) as connection:
        connection.sendall(request)
        eventually(lambda: graph.stage("vision-decoder")["requests"] >= before + 3)
    eventually(lambda: "pipeline: CancelledError" in logs(graph))
    graph.wait_until_idle("vision-decoder")


def test_a_request_survives_the_death_of_a_replica_that_it_calls(graph, said, tmp_path):
    assert post(graph, "label", file=URLS[2], category=f"die once {tmp_path / 'died'}").json()["said"] == said[2]
    assert (tmp_path / "died").exists()


def test_the_batch_api_runs_a_pipeline(graph, said):
    bodies = [{"file": URLS[0]}, {"file": URLS[1], "category": "raise"}]
    lines = "".join(json.dumps({"custom_id": str(n), "body": body}) + "\n" for n, body in enumerate(bodies))
    file = graph.openai.files.create(file=lines.encode(), purpose="batch")
    wrong = graph.http.post("/v1/batches", json={"input_file_id": file.id, "endpoint": "/v1/pipelines/lable"})
    assert "/v1/pipelines/label" in wrong.json()["error"]["message"]
    batch = graph.openai.batches.create(input_file_id=file.id, endpoint="/v1/pipelines/label", completion_window="24h")
    eventually(lambda: graph.openai.batches.retrieve(batch.id).status == "completed")
    batch = graph.openai.batches.retrieve(batch.id)
    assert json.loads(graph.openai.files.content(batch.output_file_id).text)["response"]["body"]["said"] == said[0]
    assert "ValueError: a bug" in graph.openai.files.content(batch.error_file_id).text


def test_a_job_can_use_the_servers_pipeline_with_neither_its_config_nor_its_code(graph, said, tmp_path):
    PICTURES[0].save(tmp_path / "0.png")
    (tmp_path / "rows.csv").write_text("file,category,copies\n0.png,cats,2\n0.png,raise,\n")
    triptych("run", "label", tmp_path / "rows.csv", "--output", tmp_path / "out", "--url", graph.server.url)
    good, bad = pq.read_table(tmp_path / "out/data").sort_by("row").to_pylist()
    assert json.loads(good["result"]) == {"said": said[0], "category": "cats", "letters": 4, "copies": 2}
    assert "ValueError: a bug" in bad["error"]


def test_a_job_gives_each_row_the_routes_result_or_its_own_failure(args, folder, said):
    config = folder / "config.yaml"
    config.write_text(yaml.safe_dump({"applications": [{"import_path": "graphs.app:build", "args": args}]}))
    for number, picture in enumerate(PICTURES):
        picture.save(folder / f"{number}.png")
    dies = f"die once {folder / 'died'}"
    rows = ["007,0.png,cats,2", "8,1.png,,", "9,0.png,cats,2", "10,2.png,raise,", "11,2.png,x,many", "12,no.png,,"]
    (folder / "rows.csv").write_text("\n".join(["id,file,category,copies", *rows, f"13,2.png,{dies},"]))
    command = ["run", "label", folder / "rows.csv", "--output", folder / "out", "--config", config]
    stderr = triptych(*command, "--export", "parquet").stderr
    assert [line for line in stderr.splitlines() if not line.endswith(" s left") and "Ray is slow" not in line] == []

    table = pq.read_table(folder / "out/results.parquet")
    assert table.schema.field("letters").type == pa.int64()
    by_id = {row["id"]: row for row in table.to_pylist()}
    assert len(table) == len(by_id) == 7
    results = {key: (row["said"], row["result_category"], row["result_copies"]) for key, row in by_id.items()}
    assert results["007"] == results["9"] == (said[0], "cats", 2)
    assert (results["8"], results["13"]) == ((said[1], "none", 1), (said[2], dies, 1))
    assert "ValueError: a bug" in by_id["10"]["error"]
    assert "copies: Input should be a valid integer" in by_id["11"]["error"]
    assert "file: there is no such file" in by_id["12"]["error"]
    (traceback,) = pq.read_table(folder / "out/data")["traceback"].drop_null().to_pylist()
    assert 'mine.py", line' in traceback
