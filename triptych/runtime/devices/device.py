"""A stage's device, its dtype there, and its share of the memory."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import device as TorchDevice
from torch import dtype as TorchDType

from triptych.runtime import kernels
from triptych.runtime.devices.cores import CoreLock, must_share_cores, stage_threads, usable_cores
from triptych.runtime.devices.ranks import Ranks
from triptych.settings import MIB, DType

# Each process's CUDA context and kernels lie outside torch's allocator.
_CUDA_OVERHEAD = 2**30


@dataclass(frozen=True)
class Device:
    """Hold `turn()` around each unit of work. `memory` is the bytes that the process may allocate on a GPU.

    If a network is sharded, `ranks` are the processes that hold its parts. With `fixed_point`, linear layers and a
    tower's attention multiply in 16-bit integers, and `dtype` is that of all else.
    """

    torch: TorchDevice
    dtype: TorchDType
    memory: int = 0
    compute_lock: Callable[[], AbstractContextManager[object]] = nullcontext
    ranks: Ranks = field(default_factory=Ranks)
    fixed_point: bool = False

    @property
    def is_gpu(self) -> bool:
        """Whether it has CUDA."""
        return self.torch.type == "cuda"

    @property
    def runtime_info(self) -> dict[str, str]:
        runtime_info = {"device": self.torch.type, "dtype": str(self.dtype).removeprefix("torch.")}
        return runtime_info | {"products": "int16"} if self.fixed_point else runtime_info


def finds_gpu() -> bool:
    return torch.cuda.is_available() or torch.backends.mps.is_available()


def claim(stage: str, dtype: DType, gpu_memory: float, lock_folder: Path) -> Device:
    """Take `gpu_memory` of the visible GPU, or with 0 the CPU. Stages with one `lock_folder` share its cores."""
    torch.set_num_threads(stage_threads())
    if not gpu_memory:
        _keep_freed_memory()
        compute_lock = CoreLock(lock_folder).take if must_share_cores() else nullcontext
        # Only AMX multiplies bfloat16 faster than vectors multiply int16, which rounds far less.
        fixed = dtype == "auto" and stage in ("encoder", "decoder") and not cpu_has_amx() and has_fixed_point()
        # A tower is bound by arithmetic, and emulated bfloat16 is several times slower than float32. A decoder is
        # bound by reading its weights, and a compiled kernel can widen them as it goes.
        narrow = (cpu_has_bfloat16() and not fixed) or (stage == "decoder" and kernels.HAS_CPU_KERNELS)
        return Device(
            torch.device("cpu"), _choose(dtype, narrow, torch.float32), compute_lock=compute_lock, fixed_point=fixed
        )
    if not torch.cuda.is_available():
        # Ray counts Apple's GPU as one. It shares the machine's memory, and runs what a CPU without kernels runs.
        return Device(torch.device("mps"), _choose(dtype, True, torch.float32))
    total = torch.cuda.get_device_properties(0).total_memory
    memory = max(int(total * gpu_memory) - _CUDA_OVERHEAD, int(total * gpu_memory) // 2)
    torch.cuda.set_per_process_memory_fraction(memory / total)
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return Device(torch.device("cuda", 0), _choose(dtype, has_bfloat16, torch.float16), memory)


def claim_rank(ranks: Ranks, stage: str, dtype: DType, gpu_memory: float, lock_folder: Path) -> Device:
    """`claim`, for one of several ranks. They compute at the same time, so on a CPU they divide its threads."""
    device = replace(claim(stage, dtype, gpu_memory, lock_folder), ranks=ranks)
    torch.set_num_threads(max(stage_threads() // ranks.size, 1))
    return device


@contextmanager
def loading_threads() -> Iterator[None]:
    """Stages load at the same time, without turns. On very few cores, a second thread would mostly spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if usable_cores() > 4 else 1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _choose(dtype: DType, has_bfloat16: bool, otherwise: torch.dtype) -> torch.dtype:
    if dtype == "auto":
        return torch.bfloat16 if has_bfloat16 else otherwise
    return getattr(torch, dtype)


def cpu_cache_tokens(token_bytes: int) -> int:
    """The default size of a KV cache on a CPU."""
    return max(512 * MIB // token_bytes, 8192)


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def cpu_has_amx() -> bool:
    return cpu_has_bfloat16() and torch.cpu._is_amx_tile_supported()


def has_fixed_point() -> bool:
    if not kernels.HAS_CPU_KERNELS:
        return False
    from triptych.runtime.kernels.cpu.int16_matmul import HAS_AVX2

    return HAS_AVX2


def _keep_freed_memory() -> None:
    """glibc hands large blocks back at once, so each activation would have to fault its pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 128 * 2**20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)
