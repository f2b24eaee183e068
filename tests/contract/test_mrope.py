"""Every M-RoPE family on the engine that --engine names, against its outside reference."""

import asyncio
from contextlib import closing

import pytest

from tests import mrope_cases, tiny_mrope
from tests.pipeline import BEST_DEVICE, EAGER, Pipeline
from triptych.errors import LoadError


@pytest.mark.parametrize("name", mrope_cases.WITH_MOE)
async def test_mrope_greedy_tokens_equal_the_reference(mrope, name, engine, request):
    """Prompts run in chunks, and the cache is small enough to force pre-emption."""
    if (name, engine) == ("keye_1_5", "vllm"):
        pytest.skip("on_vllm/test_settings.py runs it, with adapters")
    if (name, engine) == ("glm4v_moe", "vllm") and "not slow" in request.config.option.markexpr:
        pytest.skip("starting another engine is slow")
    case = mrope(name)
    talks, longest = list(case.talks.values()), max(len(prompt) for prompt, _ in case.answers.values())
    assert all(len(set(tokens)) > 3 for tokens in case.tokens)
    vllm = EAGER | {"max_num_batched_tokens": 96} if engine == "vllm" else {}
    decoder = {"kv_cache_tokens": longest + 144, "vllm": vllm}
    if (name, engine) == ("ernie", "vllm"):
        with pytest.raises(LoadError, match="runs on the native engine"):
            Pipeline(case.source, BEST_DEVICE, engine, decoder=decoder)
        return
    model = Pipeline(case.source, BEST_DEVICE, engine, decoder=decoder)
    with closing(model.engine):
        assert [await case.ask(model, talk) for talk in talks] == case.tokens
        for _ in range(2):
            chunks = await model.chunks(case.talks["video"], mrope_cases.TOKENS, logit_bias=case.barred)
        prompt, tokens = case.answers["video"]
        assert [token for chunk in chunks for token in chunk.token_ids] == tokens
        # vLLM's blocks have 128 tokens on a CPU.
        assert chunks[-1].usage.cached_tokens >= len(prompt) - (128 if engine == "vllm" else 16)
        assert await asyncio.gather(*(case.ask(model, talk) for talk in talks * 3)) == case.tokens * 3
        if name in ("qwen2_5_vl", "ernie"):
            await _an_answer_as_part_of_the_next_prompt_has_the_prompts_positions(case, model)


async def _an_answer_as_part_of_the_next_prompt_has_the_prompts_positions(case, model):
    """ERNIE's answer goes on from the video's last time, and its text from the width. They must not share keys."""
    part = mrope_cases.Clip(mrope_cases.scenes(3, 240))
    talk = [("user", [part])]
    letter = case.tokenizer.vocab["z"]
    assert await model.tokens(talk, 80, logit_bias={letter: 100}) == [letter] * 80
    talk += [("assistant", ["z" * 80]), ("user", ["and?"])]
    assert await case.ask(model, talk) == tiny_mrope.reference_tokens(case.source, talk, mrope_cases.TOKENS)[1]
