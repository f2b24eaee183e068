"""Matmuls in 16-bit integers against torch in float64, and whole models in them against transformers."""

import asyncio
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests import tiny
from tests.pictures import noise
from tests.pipeline import Pipeline
from triptych.runtime import kernels
from triptych.runtime.devices import device

if not kernels.has_int16_kernels():
    pytest.skip("it needs Linux and AVX2", allow_module_level=True)

from triptych.engines.native import cpu_program
from triptych.runtime.kernels.cpu.int16_attention import attend_int16
from triptych.runtime.kernels.cpu.int16_linear import Int16Linear

FIXED = replace(tiny.CPU, fixed_point=True)


def error(ours, expected):
    """The worst row's, as a share of its length."""
    return ((ours.double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def layer(inputs, outputs):
    torch.manual_seed(0)
    return torch.nn.Linear(inputs, outputs).requires_grad_(False)


def exact(linear, x):
    return F.linear(x.double(), linear.weight.double(), linear.bias.double())


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 40), (71, 37), (256, 64), (513, 33), (3072, 50)])
def test_a_linear_layer_is_ten_times_as_exact_as_bfloat16(inputs, outputs):
    fixed = Int16Linear(linear := layer(inputs, outputs))
    for rows in (*range(1, 15), 801):
        x = torch.randn(rows, inputs) * torch.logspace(-4, 4, rows)[:, None]
        assert error(fixed(x), exact(linear, x)) < 3e-4
    assert torch.equal(fixed(x[400:403]), fixed(x)[400:403])
    assert fixed(x[:0]).shape == (0, outputs)
    fixed.gelu, x = True, torch.randn(3, 5, inputs) * 4
    assert error(fixed(x), F.gelu(exact(linear, x), approximate="tanh")) < 5e-4


def test_no_sum_overflows_and_zeros_stay_zero():
    linear = layer(512, 4)
    linear.weight[0], linear.weight[1], linear.weight[2] = 1, F.one_hot(torch.tensor(3), 512), 0
    x = torch.cat((linear.weight, -linear.weight))
    torch.testing.assert_close(Int16Linear(linear)(x).double(), exact(linear, x), rtol=1e-3, atol=1e-3)


def test_the_largest_input_and_weight_can_meet_in_any_two_places():
    linear = layer(16, 32)
    linear.weight[:] = x = torch.cat((torch.eye(16), -torch.eye(16)))
    torch.testing.assert_close(Int16Linear(linear)(x).double(), exact(linear, x), rtol=0, atol=1e-3)


def test_a_row_that_is_not_finite_spoils_only_itself():
    fixed, x = Int16Linear(layer(70, 9)), torch.randn(3, 70)
    x[0, 5], x[1, 5] = torch.nan, torch.inf
    assert fixed(x).isfinite().all(dim=1).tolist() == [False, False, True]
    with pytest.raises(ValueError, match="70 inputs"):
        fixed(x[:, :69])


@pytest.mark.parametrize("shape", [(2, 77, 3, 9), (1, 513, 2, 72), (1, 256, 1, 64)])
def test_attention_equals_torchs(shape):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, *shape) * 1.5
    expected = F.scaled_dot_product_attention(*(x.double().transpose(1, 2) for x in (q, k, v)), scale=0.11)
    assert error(attend_int16(q, k, v, 0.11), expected.transpose(1, 2)) < 1e-3


def test_a_cpu_with_only_avx2_gets_the_same_products(tmp_path):
    env = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    program = """if True:
        import torch
        from triptych.runtime.kernels.cpu.int16_linear import ROWS, Int16Linear
        linear, x = torch.nn.Linear(513, 37).requires_grad_(False), torch.linspace(-9, 9, 11 * 513).view(11, -1).sin()
        print(ROWS, float((Int16Linear(linear)(x) - linear(x)).abs().max()))
    """
    rows, most = subprocess.check_output([sys.executable, "-c", program], env=os.environ | env).split()
    assert int(rows) == 6 and float(most) < 1e-3


def test_it_is_not_chosen_where_the_compiler_will_not_use_avx2():
    program = "from triptych.runtime.kernels import has_int16_kernels; print(has_int16_kernels())"
    env = os.environ | {"NUMBA_ENABLE_AVX": "0"}
    assert subprocess.check_output([sys.executable, "-c", program], env=env).strip() == b"False"


@pytest.mark.parametrize(
    ("stage", "asked", "amx", "fixed"),
    [
        ("encoder", "auto", False, True),
        ("decoder", "auto", False, True),
        ("decoder", "auto", True, False),
        ("decoder", "bfloat16", False, False),
        ("encoder", "float32", False, False),
        ("diffusion", "auto", False, False),
    ],
)
def test_only_auto_chooses_it(monkeypatch, tmp_path, stage, asked, amx, fixed):
    monkeypatch.setattr(device, "cpu_has_amx", lambda: amx)
    assert device.claim(stage, asked, 0, tmp_path).fixed_point == fixed


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "smolvlm"])
async def test_decoding_as_one_program_follows_transformers(checkpoints, monkeypatch, name):
    source, rows, run = checkpoints[name], [], cpu_program.DecodeProgram.run
    monkeypatch.setattr(cpu_program.DecodeProgram, "run", lambda self, b: rows.append(len(b.slots)) or run(self, b))
    talks = [[("user", [*[noise(n)] * (name in tiny.VISION), "what is this?" * n])] for n in (1, 9, 30)]
    pipeline = Pipeline(source, FIXED)
    engine, step = pipeline.engine, pipeline.engine._step
    monkeypatch.setattr(engine, "_step", lambda: step() if engine.stats()["requests"] == 3 else time.sleep(0.01))
    answers = await asyncio.gather(*(pipeline.tokens(talk, ignore_eos=True) for talk in talks))
    assert max(rows) == 3
    for talk, tokens in zip(talks, answers, strict=True):
        forced = iter(tokens)
        options = {"prefix_allowed_tokens_fn": lambda *_, forced=forced: [next(forced)], "output_logits": True}
        inputs = tiny.reference_inputs(source, talk)
        out = tiny.reference(source)[0].generate(
            **inputs, **options, max_new_tokens=len(tokens), eos_token_id=None, return_dict_in_generate=True
        )
        assert max(step.max() - step[0, token] for step, token in zip(out.logits, tokens, strict=True)) < 0.03
