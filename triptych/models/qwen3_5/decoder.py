"""Qwen3.5's decoder, with its multi-token prediction (MTP) head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triptych.errors import LoadError
from triptych.models.loader import TunedDecoderLoader
from triptych.models.network import StepInputs, TunedNetwork
from triptych.models.processor import Processor
from triptych.models.qwen3_5.layers import GatedDeltaNet, Layer, ZeroCenteredNorm
from triptych.runtime.attention import AttentionSpec
from triptych.runtime.checkpoints import weights
from triptych.runtime.delta_net import DeltaNetSpec
from triptych.runtime.rotary import Angles, Layout, Rotary


class MtpHead(nn.Module):
    """From a token's hidden state and the next token's embedding, it makes a hidden state for that next token."""

    def __init__(self, config: Any, attention_index: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.pre_fc_norm_embedding = ZeroCenteredNorm(width, config.rms_norm_eps)
        self.pre_fc_norm_hidden = ZeroCenteredNorm(width, config.rms_norm_eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([Layer(config, "full_attention", attention_index)])
        self.norm = ZeroCenteredNorm(width, config.rms_norm_eps)

    def forward(
        self, embeddings: Tensor, hidden: Tensor, angles: Angles, inputs: StepInputs, keys_only: bool
    ) -> Tensor:
        x = self.fc(torch.cat((self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)), dim=1))
        layer: Any = self.layers[0]
        if keys_only:
            _, kv, _ = layer.self_attn.project(layer.input_layernorm(x), angles)
            assert inputs.store
            inputs.store(layer.self_attn.index, kv)
            return x
        residual = torch.zeros_like(x)
        return self.norm(layer(x, residual, angles, inputs), residual)


class Qwen35(TunedNetwork):
    def __init__(self, config: Any, layout: Layout | None, has_mtp_layer: bool) -> None:
        kinds = config.layer_types
        if config.hidden_act != "silu":
            raise LoadError(f"hidden_act '{config.hidden_act}' is not supported; silu is")
        if "full_attention" not in kinds:
            raise LoadError("layer_types must have a full_attention layer")
        super().__init__(config, config.head_dim)
        self.layout = layout
        self.has_mtp_layer = has_mtp_layer
        self.layers = nn.ModuleList(Layer(config, kind, kinds[:i].count(kind)) for i, kind in enumerate(kinds))
        self.norm = ZeroCenteredNorm(config.hidden_size, config.rms_norm_eps)
        if has_mtp_layer:
            self.mtp = MtpHead(config, kinds.count("full_attention"))

    @property
    def attention_specs(self) -> Sequence[AttentionSpec]:
        count = self.config.layer_types.count("full_attention") + self.has_mtp_layer
        return [AttentionSpec(self.heads, self.kv_heads, self.head_dim, self.head_dim**-0.5)] * count

    @property
    def delta_net_specs(self) -> Sequence[DeltaNetSpec]:
        return [module.spec for module in self.modules() if isinstance(module, GatedDeltaNet)]

    def rotary(self, device: torch.device) -> Rotary:
        return Rotary.of(self.config, self.head_dim, device, self.layout, adjacent=False)

    def step(self, inputs: StepInputs) -> Tensor:
        x, angles = self._embed(inputs)
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x = layer(x, residual, angles, inputs)
        return self.norm(x, residual)

    def mtp_step(self, inputs: StepInputs, hidden: Tensor, keys_only: bool) -> Tensor:
        embeddings, angles = self._embed(inputs)
        return self.mtp(embeddings, hidden, angles, inputs, keys_only)

    def _embed(self, inputs: StepInputs) -> tuple[Tensor, Angles]:
        assert self.loaded_rotary
        return inputs.with_media(self.embed(inputs.token_ids)), Angles(self.loaded_rotary, inputs.positions)


class Qwen35Loader(TunedDecoderLoader[Processor]):
    def build(self) -> Qwen35:
        model = self.processor.model
        if model.has_random_weights:
            return self.build_from_config()
        # transformers saves a fine-tune without the MTP head, and leaves the head's keys in its config.
        return self._build("mtp.fc.weight" in weights.open_tensors(model.download(), model.family_spec.rename))

    def build_from_config(self) -> Qwen35:
        return self._build(bool(getattr(self.processor.text_config, "mtp_num_hidden_layers", 0)))

    def checkpoint_name(self, name: str) -> str:
        return name if name.startswith("mtp.") else super().checkpoint_name(name)

    def _build(self, has_mtp_head: bool) -> Qwen35:
        model = self.processor.model
        layout: Layout | None = "interleaved" if model.has_encoder else None
        return Qwen35(self.processor.text_config, layout, has_mtp_head and "mtp" in model.settings.decoder.drafters)
