"""The CUDA driver's virtual memory management, which separates a GPU's addresses from the memory behind them.

Torch's CUDA builds depend on `cuda-bindings`, in the version that suits them.
"""

import time
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from triptych.runtime.devices.cuda_status import checked

# The ledger forgets a replica when its process ends, and the driver may free its memory a moment later.
_PATIENCE_SECONDS = 3
# The driver must never have pages registered that the process has unmapped.
_pinned: list[Tensor] = []


@dataclass(frozen=True)
class _Bytes:
    """Torch wraps anything with this interface without a copy."""

    address: int
    size: int

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False), "version": 2}


class CudaPages:
    """The addresses stay reserved for as long as the process lives."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        self._properties = _properties(device)
        self._access = driver.CUmemAccessDesc()
        self._access.location = self._properties.location
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._address = int(checked(driver.cuMemAddressReserve(size, 0, 0, 0)))

    def map(self, offset: int, size: int) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        created = driver.cuMemCreate(size, self._properties, 0)
        while created[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY and time.monotonic() < deadline:
            time.sleep(0.05)
            created = driver.cuMemCreate(size, self._properties, 0)
        handle = checked(created)
        try:
            checked(driver.cuMemMap(self._address + offset, size, 0, handle, 0))
        finally:
            # The mapping keeps the memory alive, so `unmap` alone frees it.
            checked(driver.cuMemRelease(handle))
        checked(driver.cuMemSetAccess(self._address + offset, size, [self._access], 1))

    def unmap(self, offset: int, size: int) -> None:
        checked(driver.cuMemUnmap(self._address + offset, size))

    def view(self, offset: int, size: int) -> Tensor:
        return torch.as_tensor(_Bytes(self._address + offset, size), device=self._device)


def granularity(device: torch.device) -> int:
    minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return int(checked(driver.cuMemGetAllocationGranularity(_properties(device), minimum)))


def pin(host: Tensor) -> None:
    """Torch's own `pin_memory` would round the size up to a power of two. It stays until the process ends."""
    _pinned.append(host)
    checked(driver.cuMemHostRegister(host.data_ptr(), host.nbytes, 0))


def _properties(device: torch.device) -> Any:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device.index or 0
    return properties
