"""Qwen3.5 on the native engine, against transformers in float32."""

import asyncio
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.qwen_models import QWEN3_5_27B, QWEN3_5_35B_A3B, write_config
from tests import tiny, tiny_fp8, tiny_mrope
from tests.pictures import noise
from tests.pipeline import BEST_DEVICE, Pipeline
from tests.tiny_qwen3_5 import IMAGE, NAMES, QUESTION, TOKENS, Case
from triptych.engines.native import cuda_graphs, sizing
from triptych.engines.native.drafts.mtp_layer import MtpLayerDrafter
from triptych.runtime.devices.device import Device
from triptych.settings import DecoderSettings
from triptych.types import Prompt, SamplingParams


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return cache(lambda name: Case(name, tmp_path_factory.mktemp(name)))


async def generate(engine, *request):
    return [token async for chunk in engine.generate(*request) for token in chunk.token_ids]


async def ask_at_once(case, pipeline, times=1):
    return await asyncio.gather(*(case.ask(pipeline, talk) for talk in [*case.talks.values()] * times))


@pytest.mark.parametrize("name", NAMES)
async def test_qwen3_5_tokens_alone_in_a_batch_preempted_and_from_the_cache(cases, name):
    case = cases(name)
    assert all(len(set(tokens)) > 5 for tokens in case.tokens)
    longest = max(len(prompt) for prompt, _ in case.answers.values())
    pipeline = Pipeline(case.source, BEST_DEVICE, decoder={"kv_cache_tokens": longest + 48, "max_running": 6})
    scheduler = pipeline.engine._scheduler
    scheduler._step_tokens = 75
    assert [await case.ask(pipeline, talk) for talk in case.talks.values()] == case.tokens
    assert await ask_at_once(case, pipeline, times=2) == case.tokens * 2

    short_prompt, _ = case.answers["short"]
    sampling = SamplingParams(90, logit_bias=case.barred)
    answers = await pipeline.together(generate(pipeline.engine, Prompt(short_prompt), (), sampling) for _ in range(3))
    assert answers == [case.answer(case.talks["short"], 90)[1]] * 3
    assert pipeline.engine.stats()["preemptions"]

    for key, (prompt, tokens) in case.answers.items():
        for _ in range(2):
            chunks = await pipeline.chunks(case.talks[key], TOKENS, logit_bias=case.barred)
        assert [token for chunk in chunks for token in chunk.token_ids] == tokens
        assert chunks[-1].usage.cached_tokens > len(prompt) - 24
    assert scheduler.state_manager.num_free == scheduler.state_manager.num_slots


async def test_qwen3_5_reuses_an_image_and_an_earlier_turn(cases):
    case = cases("qwen3_5")
    pipeline = Pipeline(case.source, BEST_DEVICE)
    await case.ask(pipeline, case.talks["image"])
    first_prompt, _ = case.answers["image"]
    image_end = first_prompt.index(case.tokenizer.vocab["<|vision_end|>"])
    other_question = [("user", ["what", IMAGE, "how many?"])]
    next_turn = [*case.talks["image"], ("assistant", ["noise"]), ("user", ["and this?", noise(3)])]
    other_image = [("user", ["what", noise(4, IMAGE.size), QUESTION])]
    for talk, shared in ((other_question, image_end), (next_turn, len(first_prompt) - 8), (other_image, 0)):
        chunks = await pipeline.chunks(talk, TOKENS, logit_bias=case.barred)
        assert [token for chunk in chunks for token in chunk.token_ids] == case.answer(talk)[1]
        assert chunks[-1].usage.cached_tokens == shared // 16 * 16


@pytest.mark.parametrize("name", NAMES[:2])
async def test_qwen3_5_tokens_are_the_same_with_accepted_and_rejected_drafts(cases, name, monkeypatch):
    case = cases(name)
    answers = {tuple(prompt): tokens for prompt, tokens in case.answers.values()}

    def propose(self, requests, *_):
        """Up to three right tokens, and then a wrong one."""
        drafts = []
        for request in requests:
            rest = answers[tuple(request.prompt.token_ids)][request.num_generated :]
            right = request.num_generated % 4
            drafts.append([*rest[:right], *(token ^ 1 for token in rest[right : right + 1]), 5])
        return drafts

    pipeline = Pipeline(case.source, BEST_DEVICE, decoder={"max_running": 3})
    monkeypatch.setattr(MtpLayerDrafter, "propose", propose)
    monkeypatch.setattr(MtpLayerDrafter, "pays", lambda *_: True)
    assert await ask_at_once(case, pipeline, times=2) == case.tokens * 2
    stats = pipeline.engine.stats()
    assert 40 < stats["accepted"] < stats["drafted"] - 40


@pytest.mark.parametrize("name", NAMES[:2])
async def test_qwen3_5_mtp_head_equals_transformers_layer_and_its_guesses_run(cases, name, monkeypatch):
    """The prompt runs in chunks, one of which ends inside the image. Nearly all guesses are rejected."""
    case = cases(name)
    pipeline = Pipeline(case.source, BEST_DEVICE)
    pipeline.engine._scheduler._step_tokens = 30
    pipeline.engine._runner._graphs = None
    network = pipeline.engine._runner._network
    monkeypatch.setattr(MtpLayerDrafter, "pays", lambda *_: True)
    states, drafts = [], []
    network.mtp.norm.register_forward_hook(lambda _layer, _inputs, out: states.append(out.cpu()))
    propose = MtpLayerDrafter.propose
    monkeypatch.setattr(MtpLayerDrafter, "propose", lambda *given: drafts.append(propose(*given)) or drafts[-1])
    assert await case.ask(pipeline, case.talks["image"]) == case.answers["image"][1]
    assert (pipeline.engine.stats()["accepted"], pipeline.engine.stats()["drafted"]) == (0, TOKENS - 2)
    expected = case.mtp_states("image")
    found = torch.stack([states[0][-1], *(each[0] for each in states[1:])])
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
    guesses = tiny_mrope.reference(case.source)[0].lm_head(expected).argmax(-1).tolist()
    assert [token for [[token]] in drafts] == guesses[:-1]


async def test_qwen3_5_steps_overlap_while_drafts_do_not_pay(cases, monkeypatch):
    case = cases("qwen3_5")
    pipeline = Pipeline(case.source, BEST_DEVICE, decoder={"kv_cache_tokens": 320, "max_running": 3})
    pipeline.engine._runner.runs_async = True
    overlapped = []
    overlap = pipeline.engine._resolve
    monkeypatch.setattr(pipeline.engine, "_resolve", lambda *given: overlapped.append(overlap(*given)))
    assert await ask_at_once(case, pipeline, times=2) == case.tokens * 2
    assert len(overlapped) > 2 * TOKENS
    assert 0 < pipeline.engine.stats()["drafted"] < TOKENS


@pytest.mark.parametrize("name", NAMES[:2])
async def test_qwen3_5_resumes_an_answer_on_another_engine(cases, name):
    case = cases(name)
    pipeline = Pipeline(case.source, BEST_DEVICE, decoder={"drafters": []})
    assert not pipeline.engine._runner._network.has_mtp_layer
    original = pipeline.engine.generate
    other = Pipeline(case.source, BEST_DEVICE).engine
    for key, (_, tokens) in case.answers.items():
        calls = []
        pipeline.engine.generate = lambda *given, calls=calls: calls.append(given) or original(*given)
        await pipeline.tokens(case.talks[key], 1)
        prompt, embeddings, _ = calls[0]
        sampling = SamplingParams(TOKENS, logit_bias=case.barred, resume_tokens=tuple(tokens[:13]))
        assert await generate(other, prompt, embeddings, sampling) == tokens[13:]


async def test_qwen3_5_text_model_loads_tensors_under_the_multimodal_names(cases, tmp_path):
    case = Case("qwen3_5_text", tmp_path)
    expected = case.answer(case.talks["long"])[1]
    tensors = load_file(cases("qwen3_5").source / "model.safetensors")
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        name = name.replace("model.language_model.", "model.").replace("model.", "model.language_model.")
        tensors[name] = tensor
    save_file(tensors, tmp_path / "renamed")
    (tmp_path / "renamed").replace(tmp_path / "model.safetensors")
    pipeline = Pipeline(tmp_path, BEST_DEVICE)
    assert pipeline.engine._runner._network.has_mtp_layer
    assert await case.ask(pipeline, case.talks["long"]) == expected


def test_qwen3_5_honours_pixel_bounds(cases):
    source = cases("qwen3_5").source
    reference = tiny_mrope.reference(source)[1].image_processor
    for low, high in ((100_000, 200_000), (2_000, 9_000)):
        processor = tiny.processor(source, min_pixels=low, max_pixels=high)
        grid = reference([IMAGE], size={"shortest_edge": low, "longest_edge": high})["image_grid_thw"][0]
        assert processor.prepare("key", IMAGE, "high")[0].tokens == grid.prod() // 4
        assert processor.image_tokens(*IMAGE.size, "high") == grid.prod() // 4


@pytest.mark.parametrize(("config", "gib"), [(QWEN3_5_27B, 79), (QWEN3_5_35B_A3B, 139)], ids=["27b", "35b-a3b"])
def test_qwen3_5_at_full_size_has_transformers_parameters_and_room_for_a_batch(config, gib, tmp_path, monkeypatch):
    """The GPUs are an H100 and an H200."""
    small_vocabulary = config | {"text_config": config["text_config"] | {"vocab_size": 512}}
    write_config(tmp_path, small_vocabulary)
    tiny.edit_json(tmp_path / "config.json", text_config=config["text_config"])
    family = tiny.family(tmp_path, weights="random")
    monkeypatch.setattr("triptych.runtime.checkpoints.allocate.check_memory", lambda needed: None)
    monkeypatch.setattr(torch, "Generator", lambda device, make=torch.Generator: make())
    network = family.native_decoder.load(Device(torch.device("meta"), torch.bfloat16))
    with torch.device("meta"):
        reference = tiny.hf.AutoModelForCausalLM.from_config(family.processor.text_config)
    ours = sum(parameter.numel() for name, parameter in network.named_parameters() if not name.startswith("mtp."))
    assert ours == reference.num_parameters()

    weight_bytes = sum(parameter.nbytes for parameter in network.parameters())
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: weight_bytes)
    gpu = Device(torch.device("cuda", 0), torch.bfloat16, memory=gib * 2**30)
    sizes = sizing.choose_sizing(network, gpu, DecoderSettings(), family.processor.context)
    assert sizes.num_states > 64 + 2
    assert sizes.num_blocks * 16 > 64 * 1000
    state_bytes = sizes.num_states * sum(spec.state_bytes for spec in network.delta_net_specs)
    kv_bytes = sizes.num_blocks * 16 * 2 * sum(spec.values_per_token for spec in network.attention_specs)
    assert weight_bytes + state_bytes + kv_bytes < 0.9 * gpu.memory


@pytest.mark.parametrize("name", NAMES[:2])
async def test_qwen3_5_in_fp8_equals_transformers_on_the_dequantised_weights(cases, name, tmp_path, monkeypatch):
    """These layers are not quantised in the published FP8 checkpoints either."""
    case = cases(name)
    ignored = ("embed", "lm_head", "visual", ".gate.", "shared_expert_gate", "in_proj_a", "in_proj_b", "mtp.fc")
    monkeypatch.setattr(tiny_fp8, "IGNORED", ignored)
    quantized, twin = tiny_fp8.write(case.source, tmp_path, "block")
    _, expected = tiny_mrope.reference_tokens(twin, case.talks["image"], TOKENS)
    assert expected != case.answers["image"][1]
    assert await case.ask(Pipeline(quantized), case.talks["image"]) == expected


@pytest.mark.slow
@pytest.mark.skipif(BEST_DEVICE.is_gpu, reason="on a GPU, the other tests replay real graphs")
async def test_qwen3_5_through_the_cuda_graphs_buffers_and_triton_kernels(cases, monkeypatch):
    """A replay runs the captured step again, on the same tensors. Three requests are padded to four rows."""

    def capture(step, pool):
        result = step()
        return SimpleNamespace(replay=lambda: result.copy_(step())), result

    case = cases("qwen3_5")
    pipeline = Pipeline(case.source)
    runner = pipeline.engine._runner
    with monkeypatch.context() as patch, torch.inference_mode():
        patch.setattr(cuda_graphs, "capture", capture)
        patch.setattr(torch, "zeros", lambda *size, pin_memory=False, zeros=torch.zeros, **more: zeros(*size, **more))
        patch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
        patch.setattr(torch.cuda, "Event", lambda: SimpleNamespace(record=lambda: None, synchronize=lambda: None))
        runner._graphs = cuda_graphs.CudaGraphs(runner._network, runner._kv_caches, runner._states, 4, 16)
    runner.runs_async = True
    monkeypatch.setattr("triptych.engines.native.attention._wanted_programs", lambda device: 1)
    monkeypatch.setattr(MtpLayerDrafter, "pays", lambda *_: True)
    drafts = []
    propose = MtpLayerDrafter.propose
    monkeypatch.setattr(MtpLayerDrafter, "propose", lambda *given: drafts.append(propose(*given)) or drafts[-1])
    assert await pipeline.tokens(case.talks["image"], 4, logit_bias=case.barred) == case.answers["image"][1][:4]
    guesses = tiny_mrope.reference(case.source)[0].lm_head(case.mtp_states("image")).argmax(-1).tolist()
    assert [token for [[token]] in drafts] == guesses[:3]

    monkeypatch.setattr(MtpLayerDrafter, "pays", lambda *_: False)
    prompt, tokens = case.answers["short"]
    sampling = SamplingParams(4, logit_bias=case.barred)
    assert (
        await asyncio.gather(*(generate(pipeline.engine, Prompt(prompt), (), sampling) for _ in range(3)))
        == [tokens[:4]] * 3
    )
