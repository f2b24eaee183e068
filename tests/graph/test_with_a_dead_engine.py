"""Killing a part of the decoder. This file's name makes it run last."""

from contextlib import suppress

import openai
import psutil
import pytest

from tests.client import eventually, summary

HELLO = [("user", ["hi"])]


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("victim", ["EngineCore", "ServeReplica"])
def test_a_dead_vllm_engine_is_replaced_and_leaves_no_process(graph, engine, victim):
    if engine != "vllm":
        pytest.skip("the native engine has no processes of its own")

    def answer():
        with suppress(openai.InternalServerError):
            return summary(graph.ask("vision", HELLO))

    before = answer()
    (replica,) = [p for p in graph.server.process.children(recursive=True) if "vision-decoder" in p.cmdline()[0]]
    family = [replica, *replica.children(recursive=True)]
    (process,) = [p for p in family if victim in p.cmdline()[0]]
    stream = graph.ask("vision", HELLO, max_tokens=1000, stream=True, extra_body={"ignore_eos": True})
    process.kill()
    with pytest.raises(openai.APIError) as caught:
        list(stream)
    assert caught.value.code == ("engine_stopped" if victim == "EngineCore" else "stage_unavailable")
    eventually(lambda: all(map(is_gone, family)), 90)
    eventually(lambda: answer() == before, 300)
