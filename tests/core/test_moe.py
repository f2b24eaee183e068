"""The sparse block against transformers' own, from each layout of a checkpoint."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import Qwen3_5MoeTextConfig
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock

from triptych.models.llama.decoder import MLP
from triptych.models.moe import SoftmaxRouter, SparseMoe
from triptych.runtime.checkpoints import weights


def one_tensor_each(tensors):
    gate_up = tensors.pop("mlp.experts.gate_up_proj")
    for number, down in enumerate(tensors.pop("mlp.experts.down_proj")):
        for part, tensor in zip(("gate", "up", "down"), (*gate_up[number].chunk(2), down), strict=True):
            tensors[f"mlp.experts.{number}.{part}_proj.weight"] = tensor
    return tensors


def transposed(tensors):
    return {name: tensor.mT if tensor.dim() == 3 else tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("inner", [16, 32], ids=["square gate_up", "square down"])
@pytest.mark.parametrize("layout", [dict, one_tensor_each, transposed])
@torch.no_grad()
def test_a_moe_block_equals_transformers_from_each_layout(tmp_path, layout, inner):
    torch.manual_seed(0)
    sizes = {"moe_intermediate_size": inner, "shared_expert_intermediate_size": 24}
    config = Qwen3_5MoeTextConfig(hidden_size=32, num_experts=6, num_experts_per_tok=2, **sizes)
    reference = Qwen3_5MoeSparseMoeBlock(config)
    tensors = layout({f"mlp.{name}": tensor.normal_(0, 0.2) for name, tensor in reference.state_dict().items()})
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    block = SparseMoe(SoftmaxRouter(6, 32, 2), inner, MLP(config, 24), gate_shared=True)
    targets = weights.slots(torch.nn.ModuleDict({"mlp": block}), str)
    weights.load(weights.open_tensors(tmp_path, str), targets, skip=lambda name: False)
    x = torch.randn(9, 32)
    torch.testing.assert_close(block(x), reference(x[None])[0])
