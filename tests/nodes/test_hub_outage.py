"""`triptych serve`, started while the hub is rate limiting, with two ingress replicas."""

import json

import pytest

from benchmarks.server import serving
from cluster.placement import on_head
from graphs.greeting import poll_health
from tests.client import Client, eventually
from tests.hub import running_hub

pytestmark = pytest.mark.slow

BODY = {"model": "chat", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 2}


def test_a_graph_and_its_batch_go_on_when_the_hub_is_back(checkpoints, tmp_path):
    args = {"models": {"chat": {"source": "org/llama"}}, "ingress": {"min_replicas": 2}}
    with running_hub({"org/llama": checkpoints["llama"]}) as hub:
        hub.fail(429)
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
        env["TRIPTYCH_HOME"] = str(tmp_path / "home")
        with serving(args, env=env, deployments=[{"name": "ingress", **on_head()}]) as server:
            client = Client(server)
            reply = client.post(**BODY)
            assert reply.status_code == 503 and "rate limiting" in reply.text
            line = json.dumps({"custom_id": "a", "body": BODY}).encode()
            file = client.openai.files.create(file=line, purpose="batch")
            batches = client.openai.batches
            name = batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h").id
            eventually(lambda: "rate limiting" in str(batches.retrieve(name).errors))

            # The config comes first, so that the graph is built again, and then the replicas find a partial snapshot.
            hub.fail(429, "/tree/")
            eventually(lambda: "chat-decoder" in server.log.read_text(), 180)
            eventually(lambda: (poll_health(server.url) or {}).get("status") == "failed", 120)
            hub.recover()
            eventually(lambda: "Triptych is ready" in server.log.read_text(), 180)
            eventually(lambda: batches.retrieve(name).request_counts.completed == 1, 120)
            assert client.post(**BODY).is_success

            # To each replica, a home without the markers is one that the other does not write to.
            for marker in (tmp_path / "home" / "replicas").iterdir():
                marker.unlink()
            assert client.http.get("/v1/files").json()["error"]["code"] == "home_not_shared"
            assert client.post(**BODY).is_success
