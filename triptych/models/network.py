"""What the native engine needs from a decoder's network."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.runtime.attention import AttentionSpec
from triptych.runtime.delta_net import DeltaNetSpec
from triptych.runtime.rotary import Angles, Rotary

# Attention takes an index into `Network.attention_specs`, queries [tokens, heads, dim], and keys then values
# [tokens, 2 * kv_heads, dim]. It returns [tokens, heads * dim]. The engine supplies it, because the engine stores the
# keys and values, and knows which tokens belong to which sequence.
Attend = Callable[[int, Tensor, Tensor], Tensor]
# Its counterpart for a recurrent layer takes an index into `Network.delta_net_specs`, and the `qkvz` and `ba` of
# `DeltaNetSpec.advance`. The engine supplies it, because the engine holds each sequence's state.
Recur = Callable[[int, Tensor, Tensor], Tensor]


def attend_to_all(queries: Tensor, kv: Tensor, scale: float | None = None) -> Tensor:
    """Attention without a mask, in the shapes of `Attend`. There may be more keys than queries."""
    k, v = kv[None].transpose(1, 2).chunk(2, dim=1)
    out = F.scaled_dot_product_attention(queries[None].transpose(1, 2), k, v, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1).flatten(1)


@dataclass(frozen=True)
class StepInputs:
    """The tokens of one step, from all its requests, with a row for each."""

    token_ids: Tensor
    positions: Tensor  # [tokens, axes]
    attend: Attend
    # Each entry has the rows of some media tokens, and the embeddings that replace theirs.
    media: Sequence[tuple[Tensor, Tensor]] = ()
    recur: Recur | None = None
    # This stores a layer's keys and values as `attend` does, and computes nothing.
    store: Callable[[int, Tensor], None] | None = None

    def with_media(self, x: Tensor) -> Tensor:
        """Writes the media's embeddings into `x`. DeepStack features are further columns, which are zero for text."""
        for rows, values in self.media:
            if values.shape[1] > x.shape[1]:
                x = F.pad(x, (0, values.shape[1] - x.shape[1]))
            x[rows, : values.shape[1]] = values.to(x)
        return x


class Network(nn.Module, ABC):
    """A network that supports `taps` appends the inputs of those layers to its hidden states, for a drafter to read."""

    config: Any
    taps: tuple[int, ...] = ()
    # The longest sequence that it can run, where that is less than the model's context.
    max_context = sys.maxsize
    # With `has_mtp`, the network has a multi-token prediction head. It takes the hidden states that chose some tokens,
    # and those tokens' ids, and returns the logits for the token after each.
    has_mtp = False
    predict_next: Callable[[Tensor, Tensor], Tensor]
    # With `has_mtp_layer`, its head is a decoder layer instead, which is the last of `attention_specs`. See `mtp_step`.
    has_mtp_layer = False

    @property
    def delta_net_specs(self) -> Sequence[DeltaNetSpec]:
        """One for each recurrent layer."""
        return ()

    def mtp_step(self, inputs: StepInputs, hidden: Tensor, keys_only: bool) -> Tensor:
        """Runs the MTP layer on a step's result. Each row of `inputs` has the token after the one that it had.

        `logits` of the result predict the token after that. With `keys_only`, the layer only fills its KV cache.
        """
        raise NotImplementedError

    @property
    @abstractmethod
    def attention_specs(self) -> Sequence[AttentionSpec]:
        """One for each layer that attends."""

    @property
    @abstractmethod
    def position_axes(self) -> int:
        """3 for M-RoPE, and otherwise 1."""

    @abstractmethod
    def step(self, inputs: StepInputs) -> Tensor:
        """Returns the normalised hidden states, [tokens, width]."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """`hidden` has those rows of a step's result that sample a token."""

    @abstractmethod
    def can_capture(self) -> bool:
        """Whether a CUDA graph can capture a step, which needs the host never to wait for the GPU."""


class TunedNetwork(Network):
    """A decoder on our own kernels. `forward(x, angles, attend)` maps embeddings to normalised hidden states."""

    layers: nn.ModuleList

    def __init__(self, config: Any, head_dim: int) -> None:
        super().__init__()
        self.config = config
        self.head_dim = head_dim
        self.heads = config.num_attention_heads
        self.kv_heads = config.num_key_value_heads
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    @property
    def attention_specs(self) -> Sequence[AttentionSpec]:
        return [AttentionSpec(self.heads, self.kv_heads, self.head_dim, self.head_dim**-0.5)] * len(self.layers)

    @property
    def position_axes(self) -> int:
        return 3 if self.loaded_rotary and self.loaded_rotary.axes.any() else 1

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embed_tokens(token_ids)

    def rotary(self, device: torch.device) -> Rotary | None:
        return None

    @cached_property
    def loaded_rotary(self) -> Rotary | None:
        """`rotary`, on the device that the weights were loaded to."""
        return self.rotary(self.embed_tokens.weight.device)

    def step(self, inputs: StepInputs) -> Tensor:
        angles = Angles(self.loaded_rotary, inputs.positions) if self.loaded_rotary else None
        return self(inputs.with_media(self.embed(inputs.token_ids)), angles, inputs.attend)

    def logits(self, hidden: Tensor) -> Tensor:
        # Further columns hold the hidden states that drafters have asked for.
        return self.lm_head(hidden[:, : self.config.hidden_size])

    def can_capture(self) -> bool:
        return True
