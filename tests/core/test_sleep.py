"""Real stages that sleep, wake and take turns, in this process. They run on the GPU if there is one."""

import asyncio
import io
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from tests import tiny, tiny_embeddings, tiny_pipelines, tiny_qwen3_5, tiny_whisper
from tests.pictures import data_url, noise, saved
from tests.pipeline import BEST_DEVICE
from tests.shared_gpu import SharedGpu, until
from tests.speech import speak, story
from triptych.errors import Interrupted
from triptych.imagegen.types import ImageInputs, ImageParams
from triptych.runtime.sleep.memory import SleepMemory, sleep_memory
from triptych.runtime.sleep.region import Region
from triptych.timing import Timing
from triptych.types import ChatOptions, ImageUrl, Message, Prompt, SamplingParams

ROOMY = 16 * 2**30
DEVICE = BEST_DEVICE.torch


async def ask(replica, parts, count=12, **options):
    parts = [part if isinstance(part, str) else ImageUrl(data_url(saved(part)), "high", "image") for part in parts]
    chunks = replica.task.run([Message("user", tuple(parts))], ChatOptions(count, **options), Timing())
    return [token async for chunk in chunks for token in chunk.token_ids]


def expected(source, parts, count=12):
    return tiny.reference_tokens(source, tiny.reference_inputs(source, [("user", parts)]), count)


def test_sleep_frees_weights_and_their_views_and_wake_puts_them_back_at_the_same_addresses():
    memory = SleepMemory(DEVICE, ROOMY, lambda: None)
    with memory.loading():
        layer = torch.nn.Linear(300, 200, device=DEVICE)
        layer.table = torch.arange(6.0, device=DEVICE).view(2, 3).T
        row = layer.weight.data[5]
        scratch = torch.ones(9, device=DEVICE)
        memory.hold_scratch([scratch])
    tensors = (layer.weight, layer.bias, layer.table, row)
    values = [tensor.clone() for tensor in tensors]
    addresses = [tensor.data_ptr() for tensor in tensors]
    assert row.data_ptr() == layer.weight[5].data_ptr()
    memory.resize(0)
    assert memory.host_bytes == memory.weight_bytes >= layer.weight.nbytes
    if DEVICE.type == "cpu":
        assert not any(tensor.any() for tensor in tensors)
    memory.resize(memory.needs)
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    assert all(map(torch.equal, tensors, values))
    assert not scratch.any()


@pytest.mark.parametrize("index", [0, 20_000, -1])
def test_a_weight_that_changes_between_two_sleeps_keeps_its_new_value(index):
    memory = SleepMemory(DEVICE, ROOMY, lambda: None)
    with memory.loading():
        layer = torch.nn.Linear(300, 200, bias=False, device=DEVICE)
    weights = layer.weight.data.view(-1)
    for change in (0, 0, 1, 0, -1):
        weights[index] += change
        expected = weights.clone()
        memory.resize(0)
        memory.resize(memory.needs)
        assert torch.equal(weights, expected)


def test_a_region_keeps_what_stays_and_grows_with_zeros():
    region = Region(64 * 2**20, DEVICE, steps=8)
    region.resize(20 * 2**20)
    assert region.mapped == 24 * 2**20
    data = region.view(0, region.size)
    data[: region.mapped] = 1
    region.resize(1)
    region.resize(region.size)
    assert (int(data.count_nonzero()), int(data[8 * 2**20 - 1])) == (8 * 2**20, 1)
    region.resize(0)


async def test_work_that_outlives_its_call_delays_the_sleep(tmp_path):
    with SharedGpu(tmp_path, ROOMY, sleep_seconds=0) as gpu:
        tenancy = gpu.tenancy()
        with tenancy.loading():
            memory = sleep_memory()
            layer = torch.nn.Linear(8, 8, device=DEVICE)
            work = memory.in_use()
            work.__enter__()
        gpu.callback(tenancy.close)
        await asyncio.sleep(0.15)
        assert layer.weight.any() and not tenancy.stats()["asleep"]
        work.__exit__(None, None, None)
        await until(lambda: tenancy.stats()["asleep"])


async def test_models_that_do_not_fit_together_take_turns_and_equal_transformers(checkpoints, tmp_path):
    questions = {"smolvlm": [noise(0), "What is it?"], "qwen3": ["Tell me."], "llama": ["Go on."]}
    answers = [expected(checkpoints[name], parts) for name, parts in questions.items()]
    with SharedGpu(tmp_path, capacity=1) as gpu:
        replicas = [gpu.load(checkpoints[name], engine="native") for name in questions]
        asking = [ask(*pair) for _ in range(2) for pair in zip(replicas, questions.values(), strict=True)]
        assert await asyncio.gather(*asking) == answers * 2
        for replica, parts, answer in zip(replicas, questions.values(), answers, strict=True):
            assert await ask(replica, parts) == answer
            assert [other for other in replicas if not other["asleep"]] == [replica]
        assert all(replica["wakes"] and replica["host_bytes"] for replica in replicas)


async def test_a_kv_cache_grows_and_gives_memory_back_in_mid_answer(checkpoints, tmp_path):
    source = checkpoints["llama"]
    prompts = [[5 + index] * 100 for index in range(6)]
    inputs = [{"input_ids": torch.tensor([prompt])} for prompt in prompts]
    answers = [tiny.reference_tokens(source, each, 40, eos_token_id=None) for each in inputs]
    with SharedGpu(tmp_path, ROOMY) as gpu:
        replica = gpu.load(source, engine="native", decoder={"kv_cache_tokens": 160, "max_running": 8})
        engine = replica.stages["decoder"].engine
        cache = engine._device.sleep.engine
        smallest = engine._sizing.num_blocks

        async def generate(prompt):
            chunks = engine.generate(Prompt(prompt), (), SamplingParams(40))
            return [token async for chunk in chunks for token in chunk.token_ids]

        assert await asyncio.gather(*map(generate, prompts)) == answers
        await until(lambda: engine.stats()["kv_pages"] > smallest)

        def shrink_once(*_):
            if any(max(each.block_table) > 10 for each in engine._scheduler.running) and not has_shrunk.is_set():
                has_shrunk.set()
                engine._inbox.put(lambda: cache._resize(10))

        has_shrunk = threading.Event()
        await asyncio.to_thread(cache.resize, ROOMY)
        run = engine._runner.run
        engine._runner.run = lambda *arguments: shrink_once() or run(*arguments)
        before = engine.stats()["preemptions"]
        assert await asyncio.gather(*map(generate, prompts)) == answers
        assert engine.stats()["preemptions"] > before


async def test_a_kv_cache_makes_room_when_the_working_memory_grows(tmp_path):
    sizes = []
    with SharedGpu(tmp_path, ROOMY) as gpu:
        memory = load_layer(gpu, "a")._memory
        memory.engine = SimpleNamespace(needs=1, wants=ROOMY, host_bytes=0, resize=sizes.append)
        await until(lambda: sizes and sizes[-1] > ROOMY / 2)
        before = sizes[-1]
        memory.reserve(2**30)
        await until(lambda: sizes[-1] == before - 2**30)


async def test_recurrent_states_and_the_prefix_cache_do_not_outlive_a_sleep(tmp_path):
    case = tiny_qwen3_5.Case("qwen3_5_text", tmp_path)
    [(_, parts)] = case.talks["long"]
    _, answer = case.answer(case.talks["long"], 12)
    with SharedGpu(tmp_path, ROOMY, sleep_seconds=0) as gpu:
        replica = gpu.load(case.source, engine="native")
        for _ in range(2):
            await until(lambda: replica["asleep"])
            assert await ask(replica, parts, logit_bias=case.barred) == answer
        assert replica.stages["decoder"].stats()["cache_hits"] == 0


async def test_a_woken_diffusion_pipeline_equals_diffusers(tmp_path):
    source = tiny_pipelines.write("flux", tmp_path)
    reference = tiny_pipelines.reference(source, "a cat", 1, (32, 32), num_inference_steps=2)
    with SharedGpu(tmp_path, ROOMY, sleep_seconds=0) as gpu:
        replica = gpu.load(source)
        await until(lambda: replica["asleep"])
        params = ImageParams("a cat", seed=1, size=(32, 32), num_inference_steps=2)
        [image] = [image async for image in replica.task.run(params, ImageInputs(), None, Timing())]
    difference = np.asarray(Image.open(io.BytesIO(image.file)), float) - np.asarray(reference, float)
    assert np.abs(difference).mean() < 1 < np.asarray(reference).std()


async def test_a_woken_whisper_equals_transformers(tmp_path):
    source = tiny_whisper.write(tmp_path)
    speech = speak(story(12))
    with SharedGpu(tmp_path, ROOMY, sleep_seconds=0) as gpu:
        replica = gpu.load(source, decoder={"max_running": 2})
        await until(lambda: replica["asleep"])
        tiny_whisper.assert_equal(await replica.task.transcribe(speech), tiny_whisper.reference(source, speech))


async def test_an_embedder_sleeps_and_is_evicted_past_the_host_budget(tmp_path):
    source = tiny_embeddings.write("embed", tmp_path)
    alone = await tiny_embeddings.load(source, dtype="float32")[0].embed(["a boat"])
    with SharedGpu(tmp_path, ROOMY, sleep_seconds=0, host_memory=1e-12) as gpu:
        replica = gpu.load(source)
        await until(lambda: replica.tenancy.is_evicted)
        np.testing.assert_allclose((await replica.task.embed(["a boat"])).vectors, alone.vectors, atol=1e-5)


def load_layer(gpu, key):
    tenancy = gpu.tenancy(key)
    with tenancy.loading():
        sleep_memory()
        tenancy.layer = torch.nn.Linear(8, 8, device=DEVICE)
    gpu.callback(tenancy.close)
    return tenancy


async def test_only_a_first_load_takes_the_whole_gpu_and_a_failed_one_gives_it_back(tmp_path, monkeypatch):
    with SharedGpu(tmp_path, ROOMY) as gpu:
        first = load_layer(gpu, "known")
        await until(lambda: first.stats()["gpu_bytes"] < ROOMY / 2)
        load_layer(gpu, "known")
        assert not first.stats()["host_bytes"]
        monkeypatch.setattr(SleepMemory, "discard", Mock(side_effect=RuntimeError("CUDA error")))
        with pytest.raises(OSError, match="no weights"), gpu.tenancy("new").loading():
            sleep_memory()
            raise OSError("no weights")
        assert first.stats()["asleep"]
        await asyncio.wait_for(asyncio.wrap_future(first.gate.enter()), 60)


async def test_a_cancelled_call_stops_waiting_and_a_failed_wake_interrupts_the_others(tmp_path, monkeypatch):
    with SharedGpu(tmp_path, capacity=1) as gpu:
        sleeper = load_layer(gpu, "a")
        holder = load_layer(gpu, "b")
        running = holder.gate.enter()
        await asyncio.wrap_future(running)
        call = asyncio.ensure_future(anext(sleeper.gate(None, None)))
        await until(lambda: sleeper.gate.has_calls)
        call.cancel()
        await until(lambda: not sleeper.gate.has_calls)

        monkeypatch.setattr(sleeper._memory, "resize", lambda size: 1 / 0)
        holder.gate.leave(running)
        with pytest.raises(Interrupted, match="failed to sleep or to wake: ZeroDivisionError"):
            await anext(sleeper.gate(None, None))
        with pytest.raises(Interrupted):
            sleeper.check_health()
