"""What links need of a real Serve: its list of replicas, its wait for a destructor, and its object store."""

import asyncio

import numpy as np
import pytest
import ray
from ray import serve
from ray._private.worker import global_worker

from deployments.links.replicas import ReplicaLinks, listen
from graphs.ray_start import start_ray

pytestmark = pytest.mark.slow


async def until(condition):
    async with asyncio.timeout(120):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return result


@pytest.fixture
def handle():
    class Summer:
        """A call's second reply comes only once Serve has called the destructor."""

        def __init__(self):
            self.is_stopping = asyncio.Event()
            self.links = listen(self.answer)

        async def answer(self, reply, ref):
            reply(int((await ref).sum()))
            await self.is_stopping.wait()
            await asyncio.sleep(1)
            reply("last")

        async def __call__(self):
            return "by handle"

        async def __del__(self):
            self.is_stopping.set()
            await self.links.drain()

    start_ray()
    try:
        serve.start(proxy_location="Disabled")
        yield serve.run(serve.deployment(Summer, ray_actor_options={"num_cpus": 0}).bind(), route_prefix=None)
    finally:
        serve.shutdown()
        ray.shutdown()


async def test_a_linked_call_reads_a_lent_object_and_outlasts_its_deployment(handle):
    assert await handle.remote() == "by handle"
    links = ReplicaLinks()
    (link,) = await until(lambda: links.to_all(handle))
    ref = ray.put(np.ones(2**20, np.uint8))
    call = link.call(ref)
    assert await anext(call) == 2**20
    await asyncio.to_thread(serve.delete, "default")
    assert [reply async for reply in call] == ["last"]
    assert links.to_all(handle) == []
    # Lending has left no count behind that would keep the object in the store.
    name = ref.hex().encode()
    count_references = global_worker.core_worker.get_all_reference_counts
    assert name in count_references()
    del ref
    assert name not in count_references()
