"""What the native engine needs from a decoder's network."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.models.moe import Experts
from triptych.runtime.rotary import Rotary

# (layer, queries [tokens, heads, dim], keys then values [tokens, 2 * kv_heads, dim]) to [tokens, heads * dim].
# The engine supplies it: it stores the keys and values, and knows which tokens belong to which sequence.
Attend = Callable[[int, Tensor, Tensor], Tensor]


def attend_to_all(queries: Tensor, kv: Tensor) -> Tensor:
    """Without a mask, in the shapes of `Attend`. There may be more keys than queries."""
    k, v = kv[None].transpose(1, 2).chunk(2, dim=1)
    out = F.scaled_dot_product_attention(queries[None].transpose(1, 2), k, v, enable_gqa=True)
    return out[0].transpose(0, 1).flatten(1)


class Network(nn.Module):
    """`forward(x, angles, attend)` takes embeddings [tokens, width], and gives the normed hidden states.

    The caller applies `lm_head` to the rows it wants. A network that has taps puts the input of each layer in `taps`
    after those states, as further columns.
    """

    layers: nn.ModuleList
    taps: tuple[int, ...] = ()
    has_mtp = False

    def __init__(self, config: Any, head_dim: int) -> None:
        super().__init__()
        self.config, self.head_dim = config, head_dim
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embed_tokens(token_ids)

    def rotary(self, device: torch.device) -> Rotary | None:
        return None

    def can_capture(self) -> bool:
        """Whether a step on its GPU never waits for a result, as a CUDA graph needs."""
        return all(module.runs_without_waiting() for module in self.modules() if isinstance(module, Experts))

    def predict_next(self, hidden: Tensor, token_ids: Tensor) -> Tensor:
        """With `has_mtp`: logits for the token after each of `token_ids`, from the state that chose it."""
        raise NotImplementedError
