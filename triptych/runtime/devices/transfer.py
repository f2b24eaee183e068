"""Embeddings between torch and the form in which they travel."""

import numpy as np
import torch
from torch import Tensor

from triptych.types import Embeddings


def to_embeddings(rows: Tensor) -> Embeddings:
    if rows.is_cuda:
        # Torch keeps pinned memory for reuse. Faulting in new pages would take far longer than the copy.
        rows = torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True).copy_(rows)
    return Embeddings(rows.cpu().contiguous().view(torch.uint8).numpy(), str(rows.dtype).removeprefix("torch."))


def to_device(embeddings: Embeddings, device: torch.device) -> Tensor:
    """Straight from where they lie, with no copy on the way."""
    return torch.tensor(embeddings.data, device=device).view(getattr(torch, embeddings.dtype))


def to_tensor(embeddings: Embeddings, rows: slice | np.ndarray = slice(None)) -> Tensor:
    """A copy, because arrays in shared memory are read-only."""
    return torch.from_numpy(embeddings.data[rows].copy()).view(getattr(torch, embeddings.dtype))
