"""Nemotron Parse's decoder on vLLM's generic layers. A page reaches it as prompt embeddings."""

from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_utils import default_weight_loader


class Layer(nn.Module):
    def __init__(self, vllm_config: Any, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        quant = vllm_config.quant_config
        width = config.hidden_size
        dim = config.head_dim
        inner = config.intermediate_size

        def named(name: str) -> dict[str, Any]:
            return {"quant_config": quant, "prefix": f"{prefix}.{name}"}

        heads = config.num_attention_heads, config.num_key_value_heads
        qkv = QKVParallelLinear(width, dim, *heads, **named("self_attn.qkv_proj"))
        out = RowParallelLinear(width, width, **named("self_attn.out_proj"))
        self.self_attn = nn.ModuleDict({"qkv_proj": qkv, "out_proj": out})
        self.attention = Attention(
            qkv.num_heads, dim, dim**-0.5, qkv.num_kv_heads, cache_config=vllm_config.cache_config, **named("attention")
        )
        self.widths = [qkv.num_heads * dim, qkv.num_kv_heads * dim, qkv.num_kv_heads * dim]
        self.fc1 = ColumnParallelLinear(width, inner, **named("fc1"))
        self.fc2 = RowParallelLinear(inner, width, **named("fc2"))
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.final_layer_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        qkv, _ = self.self_attn["qkv_proj"](self.self_attn_layer_norm(x))
        x = x + self.self_attn["out_proj"](self.attention(*qkv.split(self.widths, dim=-1)))[0]
        return x + self.fc2(F.gelu(self.fc1(self.final_layer_norm(x))[0]))[0]


@support_torch_compile
class PrefixMBart(nn.Module):
    """Its config is the processor's `vllm_config`, and its weights are the published checkpoint's."""

    packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.layernorm_embedding = nn.LayerNorm(config.hidden_size)
        self.layer_norm = nn.LayerNorm(config.hidden_size)
        self.layers = nn.ModuleList(Layer(vllm_config, f"decoder.layers.{i}") for i in range(config.num_hidden_layers))
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        if config.tie_word_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.embed_tokens(input_ids) * self.config.embed_scale

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        if inputs_embeds is None:
            assert input_ids is not None
            inputs_embeds = self.embed_input_ids(input_ids)
        x = self.layernorm_embedding(inputs_embeds)
        for layer in self.layers:
            x = layer(x)
        return self.layer_norm(x)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """vLLM checks the names that this returns against the model's parameters."""
        parameters = dict(self.named_parameters())
        loaded = set()
        unused: tuple[str, ...] = ("encoder.", "decoder.extra_")
        if self.config.tie_word_embeddings:
            unused += ("lm_head.",)
        for stored, tensor in weights:
            if stored.startswith(unused):
                continue
            name = stored.removeprefix("decoder.")
            shard = []
            for part in "qkv":
                if f".{part}_proj." in name:
                    name = name.replace(f".{part}_proj.", ".qkv_proj.")
                    shard = [part]
            weight_loader = getattr(parameters[name], "weight_loader", default_weight_loader)
            weight_loader(parameters[name], tensor, *shard)
            loaded.add(name)
        return loaded
