import asyncio
import os
import shutil

import pytest

from triptych.chat.cache import MediaCache
from triptych.chat.lru import CacheEntry
from triptych.errors import BadRequest
from triptych.kinds import resolve_model
from triptych.settings import ModelSettings
from triptych.types import MediaInfo, MediaSource


class Rig:
    """Pixels take 50 bytes and embeddings 100. Three embeddings fit."""

    def __init__(self):
        self.calls, self.gate = [], asyncio.Event()
        self.gate.set()
        self.cache = MediaCache(400, self.prepare, self.encode)

    async def prepare(self, model, blob):
        self.calls.append(f"prepare {blob.key}")
        await asyncio.sleep(0)
        if blob.key == "bad":
            raise BadRequest("damaged")
        return CacheEntry(MediaInfo(blob.key, (), 1), "pixels", 50)

    async def encode(self, model, pixels):
        self.calls.append(f"encode {pixels.media_info.key}")
        await self.gate.wait()
        self.calls.append(f"encoded {pixels.media_info.key}")
        return CacheEntry(pixels.media_info, f"rows {pixels.media_info.key}", 100)

    async def ask(self, key):
        blob = MediaSource(key, b"", "auto")
        return (await self.cache.describe("m", blob))[1] or await self.cache.embed("m", blob)

    async def start(self, key):
        task = asyncio.create_task(self.ask(key))
        await asyncio.sleep(0.01)
        return task


async def test_duplicates_share_one_run_whenever_they_arrive():
    rig = Rig()
    rig.gate.clear()
    tasks = [asyncio.create_task(rig.ask("a")), await rig.start("a"), await rig.start("a")]
    rig.gate.set()
    assert [*await asyncio.gather(*tasks), await rig.ask("a")] == ["rows a"] * 4
    assert rig.calls == ["prepare a", "encode a", "encoded a"]
    assert rig.cache.stats("m") == {"cache_hits": 3, "cache_lookups": 4}


async def test_the_least_recently_used_goes_first():
    rig = Rig()
    for key in "abcadab":
        await rig.ask(key)
        assert rig.cache.size <= 400
    assert [call[-1] for call in rig.calls if call.startswith("encoded")] == list("abcdb")


@pytest.mark.parametrize("leavers", [1, 2])
async def test_work_stops_only_when_its_last_waiter_leaves(leavers):
    rig = Rig()
    rig.gate.clear()
    tasks = [await rig.start("a"), await rig.start("a")]
    for task in tasks[:leavers]:
        task.cancel()
    await asyncio.sleep(0.01)
    rig.gate.set()
    await asyncio.wait(tasks)
    assert ("encoded a" in rig.calls) == (leavers == 1)
    assert await rig.ask("a") == "rows a"


async def test_a_failure_reaches_all_and_is_not_kept():
    rig = Rig()
    for _ in range(2):
        results = await asyncio.gather(rig.ask("bad"), rig.ask("bad"), return_exceptions=True)
        assert [type(result) for result in results] == [BadRequest] * 2
    assert rig.calls == ["prepare bad"] * 2


def test_the_key_covers_bytes_detail_model_dtype_and_revision(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["smolvlm"], tmp_path / "copy")

    def key(name="m", data=b"1", detail="auto", **settings):
        return resolve_model(name, ModelSettings(source=str(folder), **settings)).model.media_source(data, detail).key

    keys = [key(), key(data=b"2"), key(detail="low"), key(name="n"), key(dtype="float16"), key(weights="random")]
    assert key() == keys[0]
    os.utime(folder / "model.safetensors", (1, 1))
    assert len({*keys, key()}) == 7


async def test_pixels_over_the_budget_are_still_prepared_once():
    calls = []

    async def work(model, given):
        calls.append(type(given))
        return CacheEntry(MediaInfo("key", (), 1), "payload", 1000)

    cache, blob = MediaCache(100, work, work), MediaSource("key", b"", "low")
    await cache.describe("model", blob)
    await cache.embed("model", blob)
    assert (calls, cache.size) == ([MediaSource, CacheEntry], 0)
