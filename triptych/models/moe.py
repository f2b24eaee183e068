"""A group of gated MLPs, of which each token uses a few, as two grouped products."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.runtime import kernels


class Experts(nn.Module):
    def __init__(self, count: int, width: int, inner: int) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(torch.empty(count, 2 * inner, width))
        self.down = nn.Parameter(torch.empty(count, width, inner))

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, member: Tensor | None = None) -> Tensor:
        """`chosen` and `weights` are [tokens, k]. A token that is no `member`, [tokens, 1], gets zeros for free."""
        count, k = len(self.down), chosen.shape[1]
        experts, order = (chosen if member is None else chosen.where(member, count)).flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(count, device=x.device), right=True, out_int32=True)
        # Rows after the last group are left as they were allocated.
        inner = kernels.on(x).silu_mul(F.grouped_mm(x[order // k], self.gate_up.mT, offs=ends))
        rows = F.grouped_mm(inner, self.down.mT, offs=ends)
        places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=x.device))
        if x.is_cuda:
            # Each token's weighted sum of its rows, in one pass over them.
            out = F.embedding_bag(places.view(-1, k), rows, mode="sum", per_sample_weights=weights)
        else:
            out = (rows[places.view(-1, k)] * weights[..., None]).sum(1)
        return out if member is None else out.where(member, 0)

    def runs_without_waiting(self) -> bool:
        """Elsewhere, torch reads the groups' sizes back and loops over them."""
        return self.down.dtype == torch.bfloat16 and torch.cuda.get_device_capability(self.down.device)[0] in (9, 10)
