"""How one layer of a decoder attends. The paged attention kernels follow this on every device."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    # A query sees only this many keys, of which its own is the last. 0 means all of them.
    window: int = 0
    # Scores become `soft_cap * tanh(score / soft_cap)`. 0 leaves them as they are.
    soft_cap: float = 0.0
    # Each head has a score, in float32, that takes part in the softmax and has no value. gpt-oss has these.
    sinks: Tensor | None = None
    # The index of an earlier layer whose keys and values this one reads, in place of storing its own.
    kv_source: int | None = None
    # Whether the tokens of a prompt's bidirectional span see each other in this layer.
    bidirectional: bool = True

    @property
    def values_per_token(self) -> int:
        """How many numbers the KV cache holds for a token."""
        return 2 * self.kv_heads * self.head_dim if self.kv_source is None else 0

    def attend(self, queries: Tensor, kv: Tensor, visible: Tensor) -> Tensor:
        """Attention in plain torch, in float32. `visible` is [queries, keys], and the result is shaped like `queries`.

        `queries` is [queries, heads, dim], and `kv` is [keys, 2 * kv_heads, dim].
        """
        q = queries[None].float().transpose(1, 2)
        k, v = kv[None].float().transpose(1, 2).chunk(2, dim=1)
        if not self.soft_cap and self.sinks is None:
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=self.scale, enable_gqa=True)
            return out[0].transpose(0, 1).to(queries.dtype)
        k, v = (each[0].repeat_interleave(self.heads // self.kv_heads, dim=0) for each in (k, v))
        scores = q[0] @ k.mT * self.scale
        if self.soft_cap:
            scores = self.soft_cap * (scores / self.soft_cap).tanh()
        scores = scores.masked_fill(~visible, -torch.inf)
        if self.sinks is not None:
            scores = torch.cat((scores, self.sinks[:, None, None].expand(-1, len(queries), 1)), dim=2)
        return (scores.softmax(2)[..., : len(kv)] @ v).transpose(0, 1).to(queries.dtype)

    def visible(self, queries: range, num_keys: int, device: torch.device, causal: bool = True) -> Tensor:
        """The mask for the tokens at the indices `queries` of a sequence."""
        distance = torch.arange(queries.start, queries.stop, device=device)[:, None]
        distance = distance - torch.arange(num_keys, device=device)
        in_window = distance < (self.window or num_keys)
        return in_window & (distance >= 0) if causal else in_window
