"""Several decoding steps in one launch. Without a GPU, a graph's replay runs its step again on the same tensors."""

from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from tests import tiny
from tests.pipeline import BEST_DEVICE, Pipeline
from triptych.engines.native import cuda_graphs
from triptych.engines.native.attention import TorchAttention
from triptych.engines.native.multi_step import MAX_STEPS, MultiStepPolicy
from triptych.types import Prompt, SamplingParams

TALKS = [[("user", [text])] for text in ("hi", "what is the weather like today?", "tell me a story " * 9, "why?")]


def attention_from_buffers(kv_caches, slots, block_tables, spans):
    batch = SimpleNamespace(slots=slots.numpy(), block_tables=block_tables.numpy(), spans=spans.numpy())
    return lambda *inputs: TorchAttention(kv_caches, batch)(*inputs)


def capture(step, pool):
    result = step()
    return SimpleNamespace(replay=lambda: result.copy_(step())), result


@pytest.fixture
def multi_step(monkeypatch):
    """Makes a pipeline that queues five steps whenever it can. Its `launches` has the most tokens of a work in each."""

    def make(source, **settings):
        pipeline = Pipeline(source, BEST_DEVICE, **settings)
        runner = pipeline.engine._runner
        if not BEST_DEVICE.is_gpu:
            with monkeypatch.context() as patch, torch.inference_mode():
                zeros = torch.zeros
                patch.setattr(torch, "zeros", lambda *size, pin_memory=False, **more: zeros(*size, **more))
                patch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
                patch.setattr(torch.cuda, "Event", lambda: SimpleNamespace(record=list, synchronize=list))
                patch.setattr(cuda_graphs, "capture", capture)
                patch.setattr(cuda_graphs, "GpuAttention", attention_from_buffers)
                runner._graphs = cuda_graphs.CudaGraphs(runner._network, runner._kv_caches, [], 8, 64)
            runner.runs_async = runner.runs_multi_step = True
        pipeline.engine._multi_step = SimpleNamespace(num_steps=5, observe=lambda *_: None)
        pipeline.launches = []
        run = runner.run_multi_step

        def counted(works, previous_tokens):
            pipeline.launches.append(max(work.num_samples for work in works))
            return run(works, previous_tokens)

        runner.run_multi_step = counted
        return pipeline

    return make


@pytest.mark.parametrize("cache_tokens", [4096, 240], ids=["roomy", "pre-empted"])
async def test_greedy_answers_equal_transformers(checkpoints, multi_step, cache_tokens):
    source = checkpoints["llama"]
    pipeline = multi_step(source, decoder={"kv_cache_tokens": cache_tokens})
    cases = list(zip(TALKS, (40, 23, 37, 2), (1.0, 1.6, 1.3, 1.0), strict=True))
    answers = await pipeline.together([pipeline.tokens(t, count, repetition_penalty=p) for t, count, p in cases])
    for answer, (talk, count, penalty) in zip(answers, cases, strict=True):
        inputs = tiny.reference_inputs(source, talk)
        assert answer == tiny.reference_tokens(source, inputs, count, repetition_penalty=penalty)
    stats = pipeline.engine.stats()
    assert 5 in pipeline.launches
    assert bool(stats["preemptions"]) == (cache_tokens == 240)
    assert (stats["kv_pages_held"], stats["drafted"], stats["generated"]) == (0, 0, sum(map(len, answers)))


async def test_mrope_positions_advance_in_each_step(mrope, multi_step):
    case = mrope("qwen3_vl")
    pipeline = multi_step(case.source)
    assert await case.ask(pipeline, case.talks["image"]) == case.answers["image"][1]
    assert 5 in pipeline.launches


async def test_a_request_may_end_at_the_last_learned_position_while_another_goes_on(tmp_path, multi_step):
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(tmp_path)
    config = hf.GPT2Config(vocab_size=len(tokenizer), n_positions=64, n_embd=64, n_layer=2, n_head=2)
    config.update({"architectures": ["GPT2LMHeadModel"], "bos_token_id": None, "eos_token_id": None})
    torch.manual_seed(0)
    tiny.write_model(hf.AutoModelForCausalLM, config.to_diff_dict(), tokenizer, tmp_path)
    pipeline = multi_step(tmp_path)

    async def tokens(prompt, count):
        chunks = pipeline.engine.generate(Prompt(prompt), (), SamplingParams(count))
        return [token async for chunk in chunks for token in chunk.token_ids]

    cases = [(list(range(21)), 43), ([5, 6, 7], 60)]
    answers = await pipeline.together([tokens(*case) for case in cases])
    for answer, (prompt, count) in zip(answers, cases, strict=True):
        inputs = {"input_ids": torch.tensor([prompt])}
        assert answer == tiny.reference_tokens(tmp_path, inputs, count, eos_token_id=None)
    assert 5 in pipeline.launches


async def test_seeded_samples_and_logprobs_are_those_of_single_steps_and_end_at_a_stop(checkpoints, multi_step):
    source = checkpoints["qwen3"]
    end = tiny.tokenizer().eos_token_id
    options = [
        {"temperature": 1.0, "seed": 1, "logprobs": 3, "logit_bias": {end: 5.0}},
        {"temperature": 0.0},
        {"temperature": 0.8, "top_p": 0.7, "seed": 2, "logprobs": 0, "repetition_penalty": 1.2},
        {"temperature": 1.0, "seed": 3, "logit_bias": {end: 4.0}},
    ]

    async def answers(pipeline):
        asks = [pipeline.chunks(talk, 30, **each) for talk, each in zip(TALKS, options, strict=True)]
        all_chunks = await pipeline.together(asks)
        tokens = [[token for chunk in chunks for token in chunk.token_ids] for chunks in all_chunks]
        scores = [each for chunks in all_chunks for chunk in chunks for each in chunk.logprobs]
        return tokens, [logprob.value for each in scores for logprob in (each, *each.best)]

    pipeline = multi_step(source)
    tokens, logprobs = await answers(pipeline)
    expected_tokens, expected_logprobs = await answers(Pipeline(source))
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
    assert 5 in pipeline.launches
    assert any(2 < len(each) < 30 and each[-1] == end for each in tokens)


@pytest.mark.parametrize(
    ("host_ms", "gpu_ms", "expected"), [(1.5, 5, 1), (8, 11, 2), (8, 3, MAX_STEPS), (2, 0.4, MAX_STEPS), (15, 25, 1)]
)
def test_the_policy_adds_steps_until_the_host_has_time_to_spare(host_ms, gpu_ms, expected):
    policy = MultiStepPolicy()

    def settle(host_ms, gpu_ms):
        for _ in range(10):
            round_ms = max(host_ms, gpu_ms * policy.num_steps)
            policy.observe(policy.num_steps, round_ms / 1000, (round_ms - host_ms) / 1000)
        return policy.num_steps

    assert settle(host_ms, gpu_ms) == expected
    assert settle(1, 5.5) == 1
