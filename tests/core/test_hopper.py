"""The attention kernel for Hopper. It is compiled anywhere on Linux, and run only on such a GPU."""

import asyncio
import re
from collections import defaultdict
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from tests import published_configs, tiny
from tests.pipeline import BEST_DEVICE, Pipeline
from triptych.runtime.attention import AttentionSpec
from triptych.runtime.devices.cuda_status import checked
from triptych.runtime.devices.device import Device
from triptych.runtime.kernels.hopper import attention
from triptych.runtime.kernels.hopper.program import DIMS, Program
from triptych.types import Prompt, SamplingParams

GPU = torch.device("cuda", 0)
ON_HOPPER = pytest.mark.skipif(not (torch.cuda.is_available() and attention.is_available(GPU)), reason="needs Hopper")
H100_SHARED_MEMORY = 227 * 1024
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize(("dtype", "group", "block_size"), [(torch.bfloat16, 1, 0), (torch.float16, 7, 16)])
def test_it_compiles_within_the_registers_and_shared_memory_and_keeps_its_matmuls_async(dim, dtype, group, block_size):
    pytest.importorskip("cuda.bindings")
    from triptych.runtime.kernels.hopper.driver import compile_source

    program = Program(dtype, dim, 4, group, block_size)
    cubin, report = compile_source(program.source())
    assert cubin.startswith(b"\x7fELF")
    assert re.findall(r"(\d+) bytes spill", report) == ["0", "0"]
    assert "serialized" not in report
    assert program.shared_bytes <= H100_SHARED_MEMORY


def test_a_launch_describes_the_cache_and_the_queries_as_they_lie_in_memory(monkeypatch):
    """The calls that need a GPU are recorded, and all else is the real bindings."""
    cuda = pytest.importorskip("cuda.bindings.driver")
    calls = defaultdict(list)

    def record(name, *results):
        def call(*arguments):
            calls[name].append(arguments)
            return cuda.CUresult.CUDA_SUCCESS, *results

        monkeypatch.setattr(cuda, name, call)

    record("cuModuleLoadData", cuda.CUmodule())
    record("cuModuleGetFunction", cuda.CUfunction())
    record("cuFuncSetAttribute")
    record("cuTensorMapEncodeTiled", cuda.CUtensorMap())
    record("cuLaunchKernel")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    queries = torch.zeros(5, 18, 96, dtype=torch.bfloat16)[:, :14]
    blocks = torch.zeros(3, 16, 4, 96, dtype=torch.bfloat16)
    spans = torch.tensor([[0, 5, 0, 0]])
    attention.attend_paged(queries, blocks, AttentionSpec(14, 2, 96, 1.0), spans, spans[0], queries.clone())

    maps = [
        (address, *([int(each) for each in sizes] for sizes in (shape, strides, box)), swizzle.name[-4:])
        for _, _, address, shape, strides, box, _, _, swizzle, _, _ in calls["cuTensorMapEncodeTiled"]
    ]
    assert maps[0] == (queries.data_ptr(), [96, 14, 5], [192, 18 * 192], [64, 7, 18], "128B")
    assert maps[5] == (blocks[0, 0, 2].data_ptr(), [96, 2, 48], [192, 4 * 192], [32, 1, 16], "_64B")
    [(_, *grid_and_block, _, _, _, _)] = calls["cuLaunchKernel"]
    assert grid_and_block == [2, 1, 1, 384, 1, 1]


def test_the_drivers_lack_of_memory_is_torchs_error_and_nvrtcs_status_of_that_number_is_not():
    driver = pytest.importorskip("cuda.bindings.driver").CUresult
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc").nvrtcResult
    assert checked((driver.CUDA_SUCCESS, 7)) == 7
    with pytest.raises(torch.OutOfMemoryError):
        checked((driver.CUDA_ERROR_OUT_OF_MEMORY, None))
    with pytest.raises(RuntimeError, match="NVRTC_ERROR_PROGRAM_CREATION_FAILURE"):
        checked((nvrtc(driver.CUDA_ERROR_OUT_OF_MEMORY.value), None))


def dense(q, k, v, visible=None):
    q, k, v = (each.double().transpose(0, 1)[None] for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1)


def assert_near(ours, expected):
    errors = (ours.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < (0.01 if ours.dtype == torch.bfloat16 else 0.002)


@ON_HOPPER
@DTYPES
@pytest.mark.parametrize("dim", DIMS)
def test_packed_sequences_equal_dense_attention_and_a_neighbours_nan_stays_its_own(dim, dtype):
    torch.manual_seed(0)
    lengths = (129, 128, 1000, 200, 2304, 255)
    qkv = torch.randn(sum(lengths), 3, 8, dim, device=GPU).to(dtype)
    # Keys that grow along the sequence keep raising the peak.
    qkv[:, 1] *= torch.linspace(1, 12, len(qkv), device=GPU)[:, None, None]
    sequences = qkv.split(lengths)
    sequences[3].fill_(torch.nan)
    assert attention.supports_varlen(*qkv.unbind(1), lengths)
    outputs = attention.attend_varlen(*qkv.unbind(1), lengths).unflatten(1, (8, dim)).split(lengths)
    for index in (0, 1, 2, 4, 5):
        assert_near(outputs[index], dense(*sequences[index].unbind(1)))


@ON_HOPPER
@pytest.mark.parametrize("count", [1, 3, 600])
def test_empty_spans_after_the_packed_sequences_change_nothing(count):
    """600 spans are more than a block has threads to count at once."""
    torch.manual_seed(0)
    lengths = (130,) * count
    qkv = torch.randn(sum(lengths) + 50, 3, 4, 72, device=GPU).bfloat16()
    qkv[-50:] = torch.nan
    spans = torch.tensor(attention.varlen_spans(lengths, 72) + [(0, 0, 0, 0)] * 100, device=GPU)
    outputs = attention.attend_spans(*qkv.unbind(1), spans)[:-50].unflatten(1, (4, 72))
    for ours, sequence in zip(outputs.split(lengths), qkv[:-50].split(lengths), strict=True):
        assert_near(ours, dense(*sequence.unbind(1)))


@ON_HOPPER
@DTYPES
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(32, 8, 128), (14, 2, 64), (3, 3, 96), (6, 2, 80), (4, 2, 72)])
@pytest.mark.parametrize("chunks", [[(0, 1)], [(0, 700), (127, 130), (3000, 3001), (1001, 1400), (120, 128)]], ids=len)
def test_paged_chunks_equal_dense_causal_attention(heads, kv_heads, dim, dtype, chunks):
    torch.manual_seed(0)
    table_starts = list(accumulate((-(-end // 16) for _, end in chunks), initial=0))
    first_rows = list(accumulate((end - start for start, end in chunks), initial=0))
    block_tables = torch.randperm(table_starts[-1], device=GPU) + 1
    blocks = torch.randn(len(block_tables) + 1, 16, 2 * kv_heads, dim, device=GPU).to(dtype)
    queries = (3 * torch.randn(first_rows[-1], heads + 2, dim, device=GPU)).to(dtype)[:, :heads]
    size = 128 // (heads // kv_heads)
    spans = [
        (row + first - start, min(size, end - first), first, table)
        for (start, end), row, table in zip(chunks, first_rows, table_starts, strict=False)
        for first in range(start, end, size)
    ]
    padded_spans = torch.tensor(spans + [(0, 0, 0, 0)] * 40, device=GPU)
    for (_, end), next_table in zip(chunks, table_starts[1:], strict=True):
        # Another request has left something in the rest of the last block.
        blocks[block_tables[next_table - 1], end % 16 or 16 :] = torch.nan
    spec = AttentionSpec(heads, kv_heads, dim, dim**-0.5)
    out = queries.new_full(queries.shape, torch.nan)
    assert attention.supports_paged(blocks, spec) and attention.can_read(queries)
    attention.attend_paged(queries, blocks, spec, padded_spans, block_tables, out)
    for (start, end), row, table in zip(chunks, first_rows, table_starts, strict=False):
        k, v = blocks[block_tables[table:]].flatten(0, 1)[:end].chunk(2, dim=1)
        visible = torch.arange(end, device=GPU) <= torch.arange(start, end, device=GPU)[:, None]
        rows = slice(row, row + end - start)
        assert_near(out[rows], dense(queries[rows], k, v, visible))


@ON_HOPPER
@pytest.mark.parametrize(("cache_dtype", "head_dim", "max_error"), [("auto", 64, 0.1), ("fp8", 128, 0.15)])
async def test_steps_that_mix_prompts_with_decoding_stay_near_transformers(tmp_path, cache_dtype, head_dim, max_error):
    """The prompts fill several steps, so the first requests decode within the later ones' CUDA graphs."""
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(tmp_path)
    sizes = tiny.SIZES | {"vocab_size": len(tokenizer), "head_dim": head_dim, "eos_token_id": 1, "bos_token_id": None}
    torch.manual_seed(0)
    tiny.write_model(
        hf.AutoModelForCausalLM, published_configs.cut(published_configs.QWEN3, sizes), tokenizer, tmp_path
    )
    device = Device(BEST_DEVICE.torch, torch.bfloat16, BEST_DEVICE.memory)
    engine = Pipeline(tmp_path, device, decoder={"kv_cache_dtype": cache_dtype}).engine
    assert engine._runner._prefill_graphs._merges_decodes == (cache_dtype == "auto")
    reference = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)

    async def answer(length):
        prompt = torch.randint(len(tokenizer), (length,)).tolist()
        chunks = [chunk async for chunk in engine.generate(Prompt(prompt), (), SamplingParams(8, logprobs=0))]
        return prompt, chunks

    for prompt, chunks in await asyncio.gather(*map(answer, [40, 1, 300, *range(900, 1000, 11)])):
        tokens = [token for chunk in chunks for token in chunk.token_ids]
        ours = torch.tensor([each.chosen for chunk in chunks for each in chunk.scores])
        with torch.inference_mode():
            logits = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :]
        assert (ours - logits.log_softmax(-1)[range(len(tokens)), tokens]).abs().mean() < max_error
