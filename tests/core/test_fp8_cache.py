"""A GPU's attention over a KV cache in FP8. Without a GPU, Triton's kernels run in its interpreter."""

import re
import sys

import pytest
import torch

from tests.core.test_hopper import GPU, ON_HOPPER, assert_near, dense
from triptych.engines.native import attention
from triptych.engines.native.batch import Batch
from triptych.engines.native.block_manager import BLOCK_SIZE, blocks_for
from triptych.engines.native.kv_cache import LayerCache
from triptych.engines.native.request import Request
from triptych.engines.native.scheduler import Work
from triptych.runtime.attention import AttentionSpec
from triptych.runtime.fp8 import FP8
from triptych.runtime.kernels.hopper import fp8_cache
from triptych.types import Prompt, SamplingParams

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Triton")
DEVICE = GPU if torch.cuda.is_available() else torch.device("cpu")
DECODES = [(length - 1, length) for length in (1, 16, 17, 64, 65, 200, 3001)]
STEPS = {
    "one decode": DECODES[-1:],
    "decodes": DECODES,
    "many decodes": DECODES * 10,
    "mixed": [(0, 700), *DECODES, (127, 130), (1001, 1400)],
}


def check_step(spans, heads, kv_heads, dim, dtype):
    torch.manual_seed(0)
    # Each request also has a block that it has not reached yet.
    counts = [blocks_for(end) + 1 for _, end in spans]
    blocks = torch.randn(sum(counts) + 1, BLOCK_SIZE, 2 * kv_heads, dim)
    works = []
    for (start, end), table in zip(spans, (torch.randperm(sum(counts)) + 1).split(counts), strict=True):
        works.append(Work(Request(Prompt([0] * end), (), SamplingParams(1)), start, end))
        works[-1].request.block_table = table.tolist()
        # Another request has left something in the rest of the last block.
        blocks[table[-2], end % BLOCK_SIZE or BLOCK_SIZE :] = torch.nan
    batch = Batch.of(works, axes=1)
    qkv = torch.randn(len(batch.token_ids), heads + 2 * kv_heads, dim).to(FP8).to(DEVICE, dtype)
    qkv[:, :heads] *= 3
    cache = LayerCache(blocks.to(FP8).to(DEVICE), AttentionSpec(heads, kv_heads, dim, dim**-0.5))
    before = cache.blocks.to(dtype)
    out = attention.GpuAttention.of([cache], batch)(0, qkv[:, :heads], qkv[:, heads:]).unflatten(1, (heads, dim))
    for (request, start, end), row in zip(works, batch.first_rows, strict=True):
        rows = slice(row, row + end - start)
        stored = torch.cat((before[request.block_table].flatten(0, 1)[:start], qkv[rows, heads:]))
        visible = torch.arange(end, device=DEVICE) <= torch.arange(start, end, device=DEVICE)[:, None]
        assert_near(out[rows], dense(qkv[rows, :heads], *stored.chunk(2, dim=1), visible))


def test_tritons_kernel_equals_dense_attention_over_the_rounded_values():
    dtype = torch.bfloat16 if DEVICE == GPU else torch.float32
    check_step([(0, 20), (40, 41), (35, 50), (0, 1)], 4, 2, 32, dtype)


@ON_HOPPER
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dtype"), [(32, 8, torch.bfloat16), (14, 2, torch.float16), (8, 1, torch.bfloat16)], ids=str
)
@pytest.mark.parametrize("step", STEPS)
def test_hoppers_kernels_equal_dense_attention_over_the_rounded_values(monkeypatch, step, heads, kv_heads, dtype):
    monkeypatch.delattr("triptych.runtime.kernels.gpu.paged_attention.attend")
    check_step(STEPS[step], heads, kv_heads, 128, dtype)


@ON_HOPPER
def test_prompts_with_too_many_blocks_to_copy_are_read_in_place(monkeypatch):
    monkeypatch.setattr(fp8_cache, "max_copied_blocks", lambda blocks: 100)
    monkeypatch.delattr(fp8_cache, "attend_prefills")
    check_step(STEPS["mixed"], 32, 8, 128, torch.bfloat16)


def test_copies_of_blocks_are_exact_and_begin_with_block_0():
    from triptych.runtime.kernels.gpu.paged_attention import copy_blocks

    blocks = (50 * torch.randn(4, BLOCK_SIZE, 6, 128)).to(FP8).to(DEVICE)
    copies = copy_blocks(blocks, torch.tensor([0, 3, 1, 3, 0], device=DEVICE), torch.float16)
    assert torch.equal(copies[:4], blocks.half()[[0, 3, 1, 3]])


@pytest.mark.parametrize(("dtype", "group"), [(torch.bfloat16, 1), (torch.float16, 8)], ids=str)
def test_the_decoding_kernel_compiles_within_its_registers(dtype, group):
    pytest.importorskip("cuda.bindings")
    from triptych.runtime.kernels.hopper.driver import compile_source

    _, report = compile_source(fp8_cache.decode_source(dtype, 8, group))
    assert re.findall(r"(\d+) bytes spill", report) == ["0", "0"]
