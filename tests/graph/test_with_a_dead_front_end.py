"""Killing the HTTP proxy and the ingress. This file's name makes it run after those that need the graph whole."""

from contextlib import suppress

import httpx
import openai
import pytest

from tests.client import eventually

HELLO = [("user", ["hi"])]


def find(graph, title):
    (process,) = [p for p in graph.server.process.children(recursive=True) if title in "".join(p.cmdline())]
    return process


def is_healthy(graph):
    with suppress(httpx.TransportError):
        return graph.http.get("/health").is_success
    return False


def test_the_ingress_and_a_decoder_have_taken_links(graph):
    assert graph.ask("joined", HELLO).usage.completion_tokens
    assert graph.ask("joined", HELLO).usage.completion_tokens
    for title in ("triptych:ingress", "triptych:joined-decoder"):
        sockets = [each for each in find(graph, title).net_connections("unix") if "/links/" in each.laddr]
        # One of them only listens.
        assert len(sockets) > 1


def test_a_killed_ingress_ends_a_stream_with_an_error_and_a_killed_proxy_comes_back(graph):
    ingress = find(graph, "triptych:ingress")
    stream = graph.ask("joined", HELLO, stream=True, max_tokens=900, n=16, extra_body={"ignore_eos": True})
    ingress.kill()
    with pytest.raises(openai.APIError, match="ingress stopped") as caught:
        list(stream)
    assert caught.value.code == "ingress_lost"
    proxy = find(graph, "ProxyActor")
    proxy.kill()
    proxy.wait(30)
    eventually(lambda: is_healthy(graph), 120)
    assert graph.ask("joined", HELLO).usage.completion_tokens
