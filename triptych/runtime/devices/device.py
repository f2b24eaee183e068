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

from triptych.runtime import kernels, torch_private
from triptych.runtime.devices import launch_priority
from triptych.runtime.devices.cores import CoreLock, must_share_cores, stage_threads, usable_cores
from triptych.runtime.devices.ranks import Ranks
from triptych.runtime.sleep.memory import SleepMemory, sleep_memory
from triptych.runtime.sleep.overhead import CUDA_OVERHEAD
from triptych.settings import MIB, DType


@dataclass(frozen=True)
class Device:
    """Hold `compute_lock()` around each unit of work. `memory` is the bytes that the process may allocate on a GPU.

    If a network is sharded, `ranks` are the processes that hold its parts. With `fixed_point`, linear layers and a
    vision encoder's attention use int16 matmuls, and everything else uses `dtype`. `sleep` is set on a shared GPU.
    """

    torch: TorchDevice
    dtype: TorchDType
    memory: int = 0
    compute_lock: Callable[[], AbstractContextManager[object]] = nullcontext
    ranks: Ranks = field(default_factory=Ranks)
    fixed_point: bool = False
    sleep: SleepMemory | None = None

    @property
    def is_gpu(self) -> bool:
        """Whether this is a CUDA device. Apple's GPUs do not count."""
        return self.torch.type == "cuda"

    def launching(self) -> AbstractContextManager[None]:
        """Put it around code that launches many kernels. On a GPU, other threads then `give_way` to it."""
        return launch_priority.launching() if self.is_gpu else nullcontext()

    @property
    def runtime_info(self) -> dict[str, str]:
        info = {"device": self.torch.type, "dtype": str(self.dtype).removeprefix("torch.")}
        if self.fixed_point:
            info["products"] = "int16"
        return info


def finds_gpu() -> bool:
    return torch.cuda.is_available() or torch.backends.mps.is_available()


def claim(stage: str, dtype: DType, gpu_memory: float, lock_folder: Path) -> Device:
    """Take `gpu_memory` of the visible GPU, or with 0 the CPU. Stages with one `lock_folder` share its cores."""
    torch.set_num_threads(stage_threads())
    sleep = sleep_memory()
    device = _claim_gpu(dtype, gpu_memory) if gpu_memory else _claim_cpu(stage, dtype, lock_folder)
    if not sleep:
        return device

    @contextmanager
    def compute_lock() -> Iterator[None]:
        with sleep.in_use(), device.compute_lock():
            yield

    return replace(device, compute_lock=compute_lock, sleep=sleep)


def _claim_gpu(dtype: DType, gpu_memory: float) -> Device:
    if not torch.cuda.is_available():
        # Ray counts Apple's GPU as one. It shares the machine's memory, and runs what a CPU without kernels runs.
        return Device(torch.device("mps"), _choose_dtype(dtype, True, torch.float32))
    total = torch.cuda.get_device_properties(0).total_memory
    memory = max(int(total * gpu_memory) - CUDA_OVERHEAD, int(total * gpu_memory) // 2)
    torch.cuda.set_per_process_memory_fraction(memory / total)
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return Device(torch.device("cuda", 0), _choose_dtype(dtype, has_bfloat16, torch.float16), memory)


def _claim_cpu(stage: str, dtype: DType, lock_folder: Path) -> Device:
    _keep_freed_memory()
    compute_lock = CoreLock(lock_folder).take if must_share_cores() else nullcontext
    # Without AMX, matmuls in int16 are faster than in bfloat16, and they round far less.
    int16 = dtype == "auto" and stage in ("encoder", "decoder") and not cpu_has_amx() and kernels.has_int16_kernels()
    # A vision encoder is bound by arithmetic, and emulated bfloat16 is several times slower than float32. A decoder
    # is bound by reading its weights, which a CPU kernel can convert to float32 as it goes.
    bfloat16 = (cpu_has_bfloat16() and not int16) or (stage == "decoder" and kernels.HAS_CPU_KERNELS)
    chosen = _choose_dtype(dtype, bfloat16, torch.float32)
    return Device(torch.device("cpu"), chosen, compute_lock=compute_lock, fixed_point=int16)


def claim_rank(ranks: Ranks, stage: str, dtype: DType, gpu_memory: float, lock_folder: Path) -> Device:
    """Like `claim`, for one of several ranks. They compute at the same time, so on a CPU they divide its threads."""
    device = replace(claim(stage, dtype, gpu_memory, lock_folder), ranks=ranks)
    torch.set_num_threads(max(stage_threads() // ranks.size, 1))
    return device


@contextmanager
def loading_threads() -> Iterator[None]:
    """Stages load at the same time, without the lock. On very few cores, a second thread would mostly spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if usable_cores() > 4 else 1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _choose_dtype(dtype: DType, has_bfloat16: bool, otherwise: torch.dtype) -> torch.dtype:
    if dtype == "auto":
        return torch.bfloat16 if has_bfloat16 else otherwise
    return getattr(torch, dtype)


def cpu_cache_tokens(token_bytes: int) -> int:
    """The default size of a KV cache on a CPU."""
    return max(512 * MIB // token_bytes, 8192)


def cpu_has_bfloat16() -> bool:
    return torch_private.has_avx512_bf16() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def cpu_has_amx() -> bool:
    return cpu_has_bfloat16() and torch_private.has_amx()


def _keep_freed_memory() -> None:
    """By default glibc returns large allocations to the system at once, so each activation would page-fault anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 128 * 2**20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)
