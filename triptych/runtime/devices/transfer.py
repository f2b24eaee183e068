"""Copies between the host and a device, and between tensors and the `Embeddings` that pass among stages."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from triptych.types import Embeddings


@dataclass(frozen=True)
class DeviceEmbeddings(Embeddings):
    """Embeddings for a decoder in the encoder's own process. `data` is a uint8 tensor, and stays on their device."""

    data: Any


def upload(values: ArrayLike, device: torch.device, dtype: type = np.int64) -> Tensor:
    return upload_tensor(torch.from_numpy(np.asarray(values, dtype)), device)


def upload_tensor(values: Tensor, device: torch.device) -> Tensor:
    """With CUDA, the copy does not wait for the work that is queued on the GPU."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


def upload_piece(piece: np.ndarray, device: torch.device) -> Any:
    """Copies an encoder's input to the device. A structured array becomes a tensor for each of its fields, by name."""
    if piece.dtype.names:
        return {name: _upload_array(piece[name][0], device) for name in piece.dtype.names}
    return _upload_array(piece, device)


def _upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """With CUDA, it makes one copy on the host, and does not wait for the work that is queued on the GPU."""
    is_cuda = device.type == "cuda"
    staged = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=is_cuda)
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=is_cuda)


def to_embeddings(rows: Tensor) -> Embeddings:
    if rows.is_cuda:
        # Torch keeps pinned memory for reuse. Faulting in new pages would take far longer than the copy.
        rows = torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True).copy_(rows)
    return Embeddings(rows.cpu().contiguous().view(torch.uint8).numpy(), str(rows.dtype).removeprefix("torch."))


def keep_on_device(rows: Tensor) -> DeviceEmbeddings:
    """Makes a copy, because a view would keep its whole batch alive."""
    data = rows.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if data.is_cuda:
        # The decoder reads it on the default stream, so its memory must not be reused before that has finished.
        data.record_stream(torch.cuda.default_stream())
    return DeviceEmbeddings(data, str(rows.dtype).removeprefix("torch."))


def concatenate(parts: list[Embeddings]) -> Embeddings:
    if isinstance(parts[0], DeviceEmbeddings):
        tensors: list[Any] = [part.data for part in parts]
        return DeviceEmbeddings(torch.cat(tensors), parts[0].dtype)
    return Embeddings(np.concatenate([part.data for part in parts]), parts[0].dtype)


def upload_embeddings(embeddings: Embeddings, device: torch.device) -> Tensor:
    data = embeddings.data if isinstance(embeddings, DeviceEmbeddings) else _upload_array(embeddings.data, device)
    return data.view(getattr(torch, embeddings.dtype))


def to_device(embeddings: Embeddings, device: torch.device) -> Tensor:
    """Copies the embeddings straight to the device, with no copy on the host first."""
    return torch.tensor(embeddings.data, device=device).view(getattr(torch, embeddings.dtype))


def to_tensor(embeddings: Embeddings, rows: slice | np.ndarray = slice(None)) -> Tensor:
    """Returns a copy, because arrays in shared memory are read-only."""
    return torch.from_numpy(embeddings.data[rows].copy()).view(getattr(torch, embeddings.dtype))
