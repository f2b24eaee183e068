"""Qwen3.5 on vLLM. On a CPU, vLLM runs Gated DeltaNet only in bfloat16, so tokens are compared by their logprobs."""

import asyncio
import inspect
from contextlib import closing

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

from tests import tiny, tiny_mrope
from tests.pipeline import BEST_DEVICE, EAGER, Pipeline
from tests.tiny_qwen3_5 import Case

pytestmark = pytest.mark.slow

# vLLM's kernels take only the published width of a recurrent head.
SIZES = {"hidden_size": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.fixture(autouse=True)
def reference_in_torch(monkeypatch):
    """transformers 5.19 would give flash-linear-attention's GPU kernels the reference's tensors, which are on a CPU."""
    for module in (modeling_qwen3_5, modeling_qwen3_5_moe):
        monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", inspect.unwrap(module.torch_chunk_gated_delta_rule))


def reference_logprobs(case, talk, tokens):
    """transformers' logprobs in float32, [tokens, vocabulary], for each of these tokens after those before it."""
    model = tiny.reference(case.source)[0]
    inputs = dict((tiny_mrope if case.takes_media else tiny).reference_inputs(case.source, talk))
    inputs["input_ids"] = torch.cat((inputs["input_ids"], torch.tensor([tokens[:-1]])), dim=1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if case.takes_media:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(tokens) - 1))
    with torch.no_grad():
        logits = model(**inputs).logits[0, -len(tokens) :]
    logits[:, list(case.barred)] = -torch.inf
    return logits.log_softmax(-1)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_5_text"])
async def test_qwen3_5_on_vllm_chooses_transformers_tokens_up_to_rounding(name, tmp_path):
    case = Case(name, tmp_path, **SIZES)
    decoder = {"max_running": 4, "vllm": EAGER}
    model = Pipeline(case.source, BEST_DEVICE, "vllm", dtype="bfloat16", decoder=decoder)
    talks = list(case.talks.values()) * 2
    with closing(model.engine):
        answers = await asyncio.gather(*(case.ask(model, talk) for talk in talks))
    for talk, tokens in zip(talks, answers, strict=True):
        logprobs = reference_logprobs(case, talk, tokens)
        behind_best = logprobs.amax(1) - logprobs[range(len(tokens)), tokens]
        assert behind_best.mean() < 0.1
