"""The recurrence of Gated DeltaNet in torch and in Triton, against transformers' layer."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from tests import tiny
from tests.pipeline import BEST_DEVICE
from triptych.engines.native.batch import Segment
from triptych.engines.native.recurrence import GpuRecurrence, LayerState, TorchRecurrence, row_runs, row_targets
from triptych.runtime.delta_net import DeltaNetSpec

DEVICE = BEST_DEVICE.torch
SIZES = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 24}


class Sequences:
    """Runs pieces of several sequences through our recurrence, and compares them with the whole in transformers."""

    def __init__(self, make_recurrence, lengths, atol=1e-4, **sizes):
        torch.manual_seed(0)
        sizes = SIZES | sizes
        layer = Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(hidden_size=16, **sizes), 0).requires_grad_(False)
        tiny.seed(layer)
        layer.A_log.copy_(torch.linspace(-6, 1, len(layer.A_log)))
        layer.out_proj = torch.nn.Identity()
        inputs = [torch.randn(length, 16) for length in lengths]
        self.expected = [layer(x[None])[0] for x in inputs]
        parts = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
        self.projected = [torch.cat([part(x) for part in parts], dim=1) for x in inputs]
        weights = layer.conv1d.weight[:, 0], layer.A_log, layer.dt_bias, layer.norm.weight
        self.spec = DeltaNetSpec(*sizes.values(), *(each.to(DEVICE) for each in weights), layer.layer_norm_epsilon)
        self.state = self.spec.allocate(8)
        for tensor in self.state:
            tensor[1:] = torch.nan
        self.make_recurrence = make_recurrence
        self.atol = atol

    def step(self, *works):
        """A work is a sequence's index, its first token, its source slot, and the slot for each state to write."""
        segments, rows, expected = [], [], []
        for sequence, start, source, targets in works:
            segments.append([])
            for end, target in targets.items():
                segments[-1].append(Segment(sum(map(len, rows)), end - start, source, target))
                rows.append(self.projected[sequence][start:end])
                expected.append(self.expected[sequence][start:end])
                start, source = end, target
        qkvz, ba = torch.cat(rows).to(DEVICE).tensor_split([-2 * self.spec.value_heads], dim=1)
        batch = SimpleNamespace(segments=segments, token_ids=np.zeros(len(qkvz)))
        out = self.make_recurrence([LayerState(self.spec, self.state)], batch)(0, qkvz, ba)
        torch.testing.assert_close(out.cpu(), torch.cat(expected), atol=self.atol, rtol=0)
        assert not any(tensor[0].any() for tensor in self.state)


def as_in_a_cuda_graph(layers, batch):
    runs, targets = (torch.from_numpy(each(batch)).to(DEVICE) for each in (row_runs, row_targets))
    return GpuRecurrence(layers, [runs], targets)


def long_prompts(sequences):
    sequences.step((0, 0, 0, {70: 1, 74: 2, 110: 3, 112: 4}), (1, 0, 0, {2: 5, 40: 6}))
    sequences.step((0, 112, 4, {113: 4}), (1, 40, 6, {76: 6}), (0, 70, 1, {71: 7}), (0, 110, 3, {111: 8}))
    sequences.step((1, 76, 6, {77: 6}))


@pytest.mark.parametrize(
    "make_recurrence",
    [TorchRecurrence, lambda layers, batch: GpuRecurrence.of(layers, batch, use_chunks=False), as_in_a_cuda_graph],
    ids=["torch", "triton", "graph"],
)
def test_delta_net_continues_in_place_from_snapshots_and_from_rejected_drafts(make_recurrence):
    sequences = Sequences(make_recurrence, [9, 4])
    sequences.step((0, 0, 0, {2: 1, 5: 2}), (1, 0, 0, {1: 3}))
    sequences.step((0, 5, 2, {6: 4, 7: 2}), (1, 1, 3, {2: 3}), (0, 2, 1, {3: 5}))
    sequences.step((0, 6, 4, {7: 6}), (0, 7, 2, {8: 2}), (1, 2, 3, {3: 3}))


def test_delta_net_in_torch_runs_long_prompts_in_chunks():
    long_prompts(Sequences(TorchRecurrence, [113, 77]))


@pytest.mark.slow
def test_delta_net_runs_long_prompts_on_flash_linear_attention(monkeypatch):
    """On a GPU, its matmuls round to TF32."""
    if not BEST_DEVICE.is_gpu:
        import triton.language as tl
        from fla.ops.common import chunk_delta_h
        from triton.runtime.autotuner import Autotuner

        # The interpreter cannot time a kernel, so each takes the first of its configs.
        monkeypatch.setattr(Autotuner, "prune_configs", lambda self, kwargs: self.configs[:1])
        monkeypatch.setattr(Autotuner, "_bench", lambda *given, **named: [0.0, 0.0, 0.0])
        monkeypatch.setattr(Autotuner, "check_disk_cache", lambda self, key, configs, bench: bench())
        # In a compiled kernel, a loop's index is a tensor.
        monkeypatch.setitem(vars(chunk_delta_h), "range", lambda n: (tl.full((), i, tl.int32) for i in range(n)))

    def make_recurrence(layers, batch):
        return GpuRecurrence.of(layers, batch, use_chunks=True)

    atol = 3e-2 if BEST_DEVICE.is_gpu else 1e-3
    long_prompts(Sequences(make_recurrence, [113, 77], atol, linear_num_key_heads=1, linear_num_value_heads=2))
