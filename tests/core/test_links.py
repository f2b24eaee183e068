"""Links over real Unix sockets, with both ends in this process."""

import asyncio
import stat
import tempfile
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from ray.serve._private.http_util import RequestIdMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse

from deployments.links import http, replicas
from deployments.links.client import CallFailed, Link, LinkLost
from deployments.links.server import LinkServer
from deployments.ray_private import get_request_id


@pytest.fixture
def folder(monkeypatch):
    """The paths of pytest's own folders can be too long for a socket."""
    with tempfile.TemporaryDirectory() as root:
        monkeypatch.setattr(replicas, "_folder", lambda: Path(root, "links"))
        yield Path(root, "links")


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0)


async def connect(path):
    link = Link(path)
    await until(lambda: link.is_open)
    return link


class Replica:
    """Each call replies with its first value, and with the others once `go_on` is set."""

    def __init__(self, path):
        self.go_on = asyncio.Event()
        self.running = 0
        self.server = LinkServer(path, self.handle)

    async def handle(self, reply, first, *others):
        self.running += 1
        try:
            reply(first)
            await self.go_on.wait()
            for value in others:
                if isinstance(value, Exception):
                    raise value
                reply(value)
        finally:
            self.running -= 1


async def test_calls_share_a_link_and_one_that_fails_or_is_cancelled_leaves_the_others_alone(folder):
    replica = Replica(folder / "a")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    link = await connect(folder / "a")
    large = bytes(3 * 2**20)
    whole, failing, left = link.call(1, large, 2), link.call(3, KeyError("why")), link.call(4, 5)
    assert [await anext(call) for call in (whole, failing, left)] == [1, 3, 4]
    left.cancel()
    await until(lambda: replica.running == 2)
    replica.go_on.set()
    assert [reply async for reply in left] == []
    assert [reply async for reply in whole] == [large, 2]
    with pytest.raises(CallFailed, match="why"):
        await anext(failing)
    assert link.num_calls == 0
    await replica.server.drain()


async def test_a_replica_finishes_its_calls_before_it_stops(folder):
    replica = Replica(folder / "a")
    link = await connect(folder / "a")
    call = link.call(1, 2)
    await anext(call)
    draining = asyncio.create_task(replica.server.drain())
    await until(lambda: not (folder / "a").exists())
    assert link.is_open and not draining.done()
    replica.go_on.set()
    await draining
    assert [reply async for reply in call] == [2]
    await until(lambda: not link.is_open)
    with pytest.raises(LinkLost):
        link.call(1)


async def test_a_lost_connection_ends_its_calls_at_both_ends(folder):
    replica = Replica(folder / "a")
    link = await connect(folder / "a")
    call = link.call(1, 2)
    await anext(call)
    await link._connection.close()
    with pytest.raises(LinkLost):
        await anext(call)
    await until(lambda: not replica.running)
    await replica.server.drain()


async def test_a_replica_that_cannot_listen_says_so_and_serves(folder, monkeypatch):
    warnings = []
    monkeypatch.setattr("deployments.links.server.logger.warning", warnings.append)
    await Replica(folder / ("a" * 200)).server.drain()
    assert "cannot listen" in warnings[0]


async def test_calls_are_left_to_serve_unless_every_replica_is_linked(folder, monkeypatch):
    monkeypatch.setattr(replicas, "fixed_replicas", lambda handle: handle)
    first, second = Replica(folder / "a"), Replica(folder / "b")
    links = replicas.ReplicaLinks()
    await until(lambda: len(links.to_all(["a", "b"])) == 2)
    assert links.to_all([]) == []
    for _ in range(20):
        assert links.to_all(["a", "on-another-node"]) == []
        await asyncio.sleep(0)
    await first.server.drain()
    await until(lambda: not links.to_all(["a", "b"]))
    await second.server.drain()


async def test_a_request_reaches_the_least_busy_ingress_whole_and_a_disconnect_cancels_it(folder, monkeypatch):
    monkeypatch.setattr(replicas, "fixed_replicas", lambda handle: ["a", "b"])
    waiting = set()

    def ingress(name):
        async def app(scope, receive, send):
            if body := await Request(scope, receive).body():
                return await JSONResponse([name, body.decode(), get_request_id()])(scope, receive, send)
            waiting.add(name)
            try:
                await receive()
            finally:
                waiting.remove(name)

        return LinkServer(folder / name, lambda *arguments: http.respond(app, *arguments))

    servers = [ingress("a"), ingress("b")]
    links = http.IngressLinks()
    handle = SimpleNamespace(app_name="triptych")

    async def proxy(scope, receive, send):
        async for message in links(handle, scope | {http.HAS_SMALL_BODY: True}, receive):
            await send(message)

    async def two_parts():
        yield b"one "
        yield b"two"

    await until(lambda: links(handle, {http.HAS_SMALL_BODY: True}, None))
    assert links(handle, {}, None) is None
    received = asyncio.Queue()
    received.put_nowait({"type": "http.request"})
    leaving = asyncio.create_task(RequestIdMiddleware(proxy)({"type": "http", "headers": []}, received.get, None))
    await until(lambda: waiting == {"a"})
    client = httpx.AsyncClient(transport=httpx.ASGITransport(RequestIdMiddleware(proxy)))
    reply = await client.post("http://a/v1/x", content=two_parts(), headers={"X-Request-Id": "mine"})
    assert reply.json() == ["b", "one two", "mine"]
    received.put_nowait({"type": "http.disconnect"})
    await leaving
    await until(lambda: not waiting)
    await asyncio.gather(*(server.drain() for server in servers))
