"""All the memory of a replica that shares its GPU: what it needs, what it holds, and how it gives that back."""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol
from weakref import WeakSet

import torch
from torch import Tensor, nn

from triptych.errors import LoadError
from triptych.runtime.sleep.offload import Offloaded
from triptych.runtime.sleep.overhead import CUDA_OVERHEAD
from triptych.runtime.sleep.region import synchronize
from triptych.runtime.sleep.tensors import in_batches, instances, move_to_region, tensors_of, with_aliases

# An engine's KV cache holds at least this many tokens while it is awake, unless its settings say otherwise.
MIN_CACHE_TOKENS = 32_768
# Until it has been seen to use more, a replica is expected to work in as much memory as its weights take, within these.
_MIN_WORKING_BYTES = 2**30
_MAX_WORKING_SHARE = 0.1

_loading: ContextVar["SleepMemory | None"] = ContextVar("loading", default=None)


class EngineMemory(Protocol):
    """The memory that an engine manages itself. Sizes are in bytes."""

    @property
    def needs(self) -> int: ...

    @property
    def wants(self) -> int: ...

    @property
    def host_bytes(self) -> int: ...

    def resize(self, size: int) -> None:
        """With 0, the engine sleeps. Otherwise it takes at most `size`, which is at least what it needs."""

    def discard(self) -> None:
        """Frees what an engine that failed to start has left."""


def sleep_memory() -> "SleepMemory | None":
    """The memory of the replica that this thread is loading, if that shares its GPU. It waits for the load's turn."""
    memory = _loading.get()
    if memory:
        memory.begin()
    return memory


class SleepMemory:
    """`capacity` is the most that any replica can have. `wait_for_turn` blocks until the load may use the device."""

    def __init__(self, device: torch.device, capacity: int, wait_for_turn: Callable[[], None]) -> None:
        self.engine: EngineMemory | None = None
        # The most that the load took at once. It stays 0 if the engine is another process.
        self.load_bytes = 0
        # Such an engine measures the GPU's free memory as it starts and sleeps, so no neighbour may grow meanwhile.
        self.has_engine_process = False
        self._device = device
        self._capacity = capacity
        self._wait_for_turn = wait_for_turn
        self._has_begun = False
        # These are another replica's, or have been moved already.
        self._seen = WeakSet(instances(nn.Module))
        self._earlier_graphs = len(instances(torch.cuda.CUDAGraph))
        self._moved: set[int] = set()
        self._regions: list[Offloaded] = []
        self._reserved = 0
        self._working_peak = 0
        self._peak = 0
        self._leftover = 0
        self._is_asleep = False
        self._users = 0
        self._state = threading.Condition()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Load the stages inside this. Their weights are found at its end, as the process's new torch modules."""
        token = _loading.set(self)
        try:
            yield
        finally:
            _loading.reset(token)
        self.begin()
        if not self.engine and len(instances(torch.cuda.CUDAGraph)) > self._earlier_graphs:
            raise LoadError("it captures CUDA graphs as it loads, so its weights cannot sleep; set its gpus")
        self.hold_weights()
        self._note_peak()
        self._leftover = self._release_cache()
        if not self.has_engine_process:
            self.load_bytes = max(self._peak + (self.engine.needs if self.engine else 0), self.needs) + self.overhead

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._wait_for_turn()

    def hold_weights(self) -> None:
        """Gives the weights that have been loaded so far their final addresses. Call it before any graph's capture."""
        gc.collect()  # A network that the load has dropped must not be kept.
        modules = [module for module in instances(nn.Module) if module not in self._seen]
        self._seen.update(modules)
        self._move(tensors_of(modules), keeps_contents=True)

    def hold_scratch(self, tensors: Iterable[Tensor]) -> None:
        """Like `hold_weights`, for tensors whose contents matter only during a call. They wake as zeros."""
        self._move(tensors, keeps_contents=False)

    def reserve(self, size: int) -> None:
        """Adds to the memory that the replica is expected to work in."""
        self._reserved += size

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Work that outlives its cancelled call delays the sleep, or waits here for the next wake."""
        with self._state:
            self._state.wait_for(lambda: not self._is_asleep)
            self._users += 1
        try:
            yield
        finally:
            with self._state:
                self._users -= 1
                self._state.notify_all()

    @property
    def weight_bytes(self) -> int:
        return sum(each.region.size for each in self._regions if each.keeps_contents)

    @property
    def host_bytes(self) -> int:
        return sum(each.host_bytes for each in self._regions) + (self.engine.host_bytes if self.engine else 0)

    @property
    def overhead(self) -> int:
        """What stays on the GPU while the replica sleeps: each process's CUDA context, and its graphs' buffers."""
        processes = 2 if self.has_engine_process else 1
        return self._leftover + (processes * CUDA_OVERHEAD if self._device.type == "cuda" else 0)

    @property
    def needs(self) -> int:
        return self._own_needs + (self.engine.needs if self.engine else 0)

    @property
    def wants(self) -> int:
        return self._own_needs + (self.engine.wants if self.engine else 0)

    def measure(self) -> None:
        """Raises `needs` if the work has taken more than was expected. Call it now and then."""
        if self._device.type == "cuda":
            peak = torch.cuda.max_memory_reserved(self._device) - self._leftover
            self._working_peak = max(self._working_peak, peak)

    def resize(self, size: int) -> None:
        """With 0, the replica sleeps. Otherwise it wakes, and its engine gets what the rest does not need."""
        synchronize(self._device)
        if not size:
            self._sleep()
            return
        if self._is_asleep:
            for each in self._regions:
                each.wake()
            synchronize(self._device)
            with self._state:
                self._is_asleep = False
                self._state.notify_all()
        if self.engine:
            self.engine.resize(max(size - self._own_needs, self.engine.needs))

    def discard(self) -> None:
        """Frees the memory of a load that has failed."""
        if self._has_begun:
            self._release_cache()
            if self.engine:
                self.engine.discard()
            for each in self._regions:
                each.region.resize(0)

    @property
    def _own_needs(self) -> int:
        expected = min(max(self.weight_bytes, _MIN_WORKING_BYTES), int(_MAX_WORKING_SHARE * self._capacity))
        regions = sum(each.region.cost(each.region.size) for each in self._regions)
        return regions + max(expected + self._reserved, self._working_peak)

    def _sleep(self) -> None:
        if self.engine:
            self.engine.resize(0)
        with self._state:
            self._state.wait_for(lambda: not self._users)
            self._is_asleep = True
        synchronize(self._device)
        self.measure()
        for each in self._regions:
            each.sleep()
        self._leftover = self._release_cache()

    def _move(self, tensors: Iterable[Tensor], keeps_contents: bool) -> None:
        synchronize(self._device)
        storages = with_aliases(tensors, self._device)
        for batch in in_batches(aliases for address, aliases in storages.items() if address not in self._moved):
            self._regions.append(Offloaded(move_to_region(batch, self._device), self._device, keeps_contents))
            self._moved |= {aliases[0].untyped_storage().data_ptr() for aliases in batch}
            self._note_peak()
            self._release_cache()

    def _note_peak(self) -> None:
        in_torch = torch.cuda.max_memory_reserved(self._device) if self._device.type == "cuda" else 0
        self._peak = max(self._peak, in_torch + sum(each.region.mapped for each in self._regions))

    def _release_cache(self) -> int:
        """Returns what torch's allocator still has."""
        if self._device.type != "cuda":
            return 0
        synchronize(self._device)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        return torch.cuda.memory_reserved(self._device)
