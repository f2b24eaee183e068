"""A caption job that uses a running server's model."""

import asyncio

import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient

from deployments.api.app import create_app
from deployments.api.catalog import Catalog
from deployments.topology import Topology
from graphs.jobs.backend import RayDataBackend
from graphs.jobs.job import caption_job
from tests.graph.conftest import KEY
from tests.jobs import triptych
from tests.pictures import noise, saved
from triptych.errors import JobError
from triptych.jobs.items import Item
from triptych.jobs.work import Work
from triptych.settings import Limits


def on_server(url, model=None):
    return caption_job(None, model, "Is it {colour}?", "high", None, 8, url=url).job


def answer(graph, *parts):
    return graph.ask("vision", [("user", list(parts))], max_tokens=8, seed=0).choices[0].message.content.strip()


def test_its_steps_give_what_the_route_gives(graph, monkeypatch):
    monkeypatch.delenv("TRIPTYCH_API_KEY", raising=False)
    with pytest.raises(JobError, match="needs its API key in TRIPTYCH_API_KEY"):
        on_server(graph.server.url)
    monkeypatch.setenv("TRIPTYCH_API_KEY", KEY)
    with pytest.raises(JobError, match=r"no chat model 'typo'\. Choose one with --model: .*vision"):
        on_server(graph.server.url, "typo")
    with pytest.raises(JobError, match="as a Triptych server"):
        on_server(f"{graph.server.url}/elsewhere")

    job = on_server(f"{graph.server.url}/v1/")
    settings = job.kind.model.settings
    assert (settings.url.endswith("/v1?priority=batch"), settings.decoder.max_running) == (True, 12)
    backend = RayDataBackend(job.kind, job.limits)
    backend.load_processor()
    backend.stages |= job.kind.load_stages(("decoder",), None).stages

    async def captions():
        results = []
        for source, data in (("a.png", saved(noise(0))), ("", b"")):
            work = await job.preprocess(backend.context(), Work("", Item(source, columns={"colour": "red"})), data)
            results.append((await job.generate(backend.context(), work)).fields["caption"])
        await backend.stages["decoder"].engine.close()
        return results

    assert asyncio.run(captions()) == [answer(graph, noise(0), "Is it red?"), answer(graph, "Is it red?")]


def test_batch_priority_takes_the_tasks_of_the_batch_api():
    live, batch = (Catalog(Topology({}, {"m": name}, [], {}), {}, 1) for name in ("Live.", "Batch."))
    http = TestClient(create_app(live, batch, None, Limits(), None, [], {}))
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    replies = [http.post(f"/v1/chat/completions{query}", json=body) for query in ("", "?priority=batch", "?priority=x")]
    assert [reply.json()["error"]["message"] for reply in replies[:2]] == ["Live.", "Batch."]
    assert replies[2].status_code == 400


@pytest.mark.slow
def test_the_command(graph, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIPTYCH_API_KEY", KEY)
    (tmp_path / "a.png").write_bytes(saved(noise(0)))
    (tmp_path / "m.csv").write_text("id,path,colour\n01,a.png,red\n02,,blue\n03,a.png,red\n")
    options = ["--url", graph.server.url, "--prompt", "Is it {colour}?", "--detail", "high", "--max-tokens", 8]
    assert "3 ok and 0 failed" in triptych("caption", tmp_path / "m.csv", "--output", tmp_path / "out", *options).stdout
    rows = pq.read_table(tmp_path / "out/data").sort_by("row").to_pylist()
    red = answer(graph, noise(0), "Is it red?")
    assert [(row["id"], row["caption"]) for row in rows] == [
        ("01", red),
        ("02", answer(graph, "Is it blue?")),
        ("03", red),
    ]
