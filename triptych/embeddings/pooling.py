"""From a text's hidden states to one vector."""

import torch
from torch import Tensor


def pool(hidden: Tensor, mask: Tensor, modes: tuple[str, ...]) -> Tensor:
    """`hidden` is [texts, positions, width], padded on the right. `mask` is true for the positions that count."""
    return torch.cat([_pool(hidden.float(), mask, mode) for mode in modes], dim=-1)


def _pool(hidden: Tensor, mask: Tensor, mode: str) -> Tensor:
    rows = torch.arange(len(hidden), device=hidden.device)
    ranks = torch.arange(1, hidden.shape[1] + 1, device=hidden.device)
    if mode == "cls":
        return hidden[rows, mask.int().argmax(dim=1)]
    if mode == "lasttoken":
        return hidden[rows, (mask * ranks).argmax(dim=1)]
    if mode == "max":
        return hidden.masked_fill(~mask[..., None], -torch.inf).amax(dim=1)
    weights = (mask * ranks if mode == "weightedmean" else mask).float()
    total = weights.sum(dim=1, keepdim=True).clamp(min=1)
    if mode == "mean_sqrt_len_tokens":
        total = total.sqrt()
    return (weights[:, None] @ hidden)[:, 0] / total
