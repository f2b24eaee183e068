"""Killing a part of the decoder. This file's name makes it run last."""

from contextlib import suppress

import psutil
import pytest

from tests.client import eventually

HELLO = [("user", ["hi"])]


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def engine_core(replica):
    # The core does not always get its title. setproctitle does nothing once the environment's first variable has been
    # reassigned. vLLM reassigns several, and Ray gives each worker its variables in a random order.
    names = ("EngineCore", "spawn_main")
    (core,) = [child for child in replica.children() if any(name in " ".join(child.cmdline()) for name in names)]
    return core


@pytest.mark.parametrize("victim", ["EngineCore", "ServeReplica"])
def test_a_dead_vllm_engine_is_replaced_in_mid_stream_and_leaves_no_process(graph, engine, victim):
    if engine != "vllm":
        pytest.skip("the native engine has no processes of its own")

    options = {"max_tokens": 300, "extra_body": {"ignore_eos": True}}
    before = graph.ask("vision", HELLO, **options).choices[0].message.content
    (replica,) = [p for p in graph.server.process.children(recursive=True) if "vision-decoder" in p.cmdline()[0]]
    family = [replica, *replica.children(recursive=True)]
    process = engine_core(replica) if victim == "EngineCore" else replica
    stream = graph.ask("vision", HELLO, stream=True, **options)
    process.kill()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == before
    eventually(lambda: all(map(is_gone, family)), 90)
