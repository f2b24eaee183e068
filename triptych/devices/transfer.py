"""Embeddings between torch and the form in which they travel."""

import numpy as np
import torch
from torch import Tensor

from triptych.types import Embeddings


def to_embeddings(rows: Tensor) -> Embeddings:
    return Embeddings(rows.cpu().contiguous().view(torch.uint8).numpy(), str(rows.dtype).removeprefix("torch."))


def to_tensor(embeddings: Embeddings, rows: slice | np.ndarray = slice(None)) -> Tensor:
    """A copy, because arrays in shared memory are read-only."""
    return torch.from_numpy(embeddings.data[rows].copy()).view(getattr(torch, embeddings.dtype))
