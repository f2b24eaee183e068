"""What the native engine needs from a decoder's network."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.models.moe import Experts
from triptych.runtime.rotary import Rotary

# Attention takes a layer's index, queries [tokens, heads, dim], and keys then values [tokens, 2 * kv_heads, dim].
# It returns [tokens, heads * dim]. The engine supplies it, because the engine stores the keys and values, and knows
# which tokens belong to which sequence.
Attend = Callable[[int, Tensor, Tensor], Tensor]


def attend_to_all(queries: Tensor, kv: Tensor) -> Tensor:
    """Attention without a mask, in the shapes of `Attend`. There may be more keys than queries."""
    k, v = kv[None].transpose(1, 2).chunk(2, dim=1)
    out = F.scaled_dot_product_attention(queries[None].transpose(1, 2), k, v, enable_gqa=True)
    return out[0].transpose(0, 1).flatten(1)


class Network(nn.Module):
    """`forward(x, angles, attend)` takes embeddings [tokens, width], and returns the normalised hidden states.

    The caller applies `lm_head` to the rows it wants. A network that supports `taps` appends the inputs of those
    layers to the hidden states, as further columns, for a drafter to read.
    """

    layers: nn.ModuleList
    taps: tuple[int, ...] = ()
    # With `has_mtp`, the network has a multi-token prediction head. It takes the hidden states that chose some tokens,
    # and those tokens' ids, and returns the logits for the token after each.
    has_mtp = False
    predict_next: Callable[[Tensor, Tensor], Tensor]

    def __init__(self, config: Any, head_dim: int) -> None:
        super().__init__()
        self.config = config
        self.head_dim = head_dim
        self.heads = config.num_attention_heads
        self.kv_heads = config.num_key_value_heads
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embed_tokens(token_ids)

    def rotary(self, device: torch.device) -> Rotary | None:
        return None

    def can_capture(self) -> bool:
        """Whether a CUDA graph can capture a step, which needs the host never to wait for the GPU."""
        return all(module.can_capture() for module in self.modules() if isinstance(module, Experts))
