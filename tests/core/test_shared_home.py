"""The stored routes of several ingress replicas, with a set in place of Ray's key-value store."""

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from ray.experimental import internal_kv

from deployments.api.errors import error_response
from deployments.api.stored import stored_routes
from triptych.batches.batches import Batches
from triptych.batches.database import Database
from triptych.batches.files import Files
from triptych.errors import TriptychError
from triptych.settings import Limits


@pytest.fixture(autouse=True)
def key_value_store(monkeypatch):
    keys = set()

    def listed(prefix, namespace):
        return [key.encode() for key in keys if key.startswith(prefix)]

    monkeypatch.setattr(internal_kv, "_internal_kv_put", lambda key, value, namespace: keys.add(key))
    monkeypatch.setattr(internal_kv, "_internal_kv_list", listed)


def replica(home, build_id="first"):
    database = Database(home)
    app = FastAPI(exception_handlers={TriptychError: error_response})
    app.include_router(stored_routes(Batches(database, Files(database, 1000)), Limits(), build_id))
    return TestClient(app)


def upload(client):
    return client.post("/files", files={"file": b"text"}, data={"purpose": "batch"})


def test_replicas_on_one_home_share_files_whatever_its_path(tmp_path):
    first = replica(tmp_path / "home")
    (tmp_path / "mount").symlink_to(tmp_path / "home")
    second = replica(tmp_path / "mount")
    assert second.get(f"/files/{upload(first).json()['id']}/content").text == "text"


def test_replicas_with_a_home_each_all_refuse_until_the_next_build(tmp_path):
    for client in [replica(tmp_path / "a"), replica(tmp_path / "b")]:
        for reply in (upload(client), client.get("/batches")):
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "home_not_shared")
    assert upload(replica(tmp_path / "a", "second")).is_success


def test_a_replica_starts_without_a_home_that_it_can_write(tmp_path):
    (tmp_path / "home").touch()
    client = replica(tmp_path / "home")
    assert upload(client).json()["error"]["code"] == "storage_failed"
    (tmp_path / "home").unlink()
    assert upload(client).is_success
