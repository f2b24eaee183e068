"""A simulated GPU that replicas share. The real `allot` and `evictions` decide who is awake and who must end."""

import math

from cluster.planning.files import Offer
from cluster.planning.replica import Replica
from cluster.sharing import Tenant, allot, evictions
from triptych.runtime.sleep.overhead import CUDA_OVERHEAD

# A wake takes this beside its copy, as measured on an H200.
_FIXED_WAKE_SECONDS = 0.01
# A replica takes about this long to notice that it must sleep, and to free its memory. Only its first sleep copies.
_SLEEP_SECONDS = 0.1
# These two are assumptions: the time lost where several processes use the GPU, and the part of a start that uses it.
_SWITCHING_COST = 0.05
LOADING_SHARE = 0.5


class SharedGpu:
    def __init__(self, offer: Offer) -> None:
        self.replicas: list[Replica] = []
        self._offer = offer
        self._freed_at = -math.inf  # when the last replica to sleep has freed its memory
        self._measured: set[str] = set()  # the models whose need of memory is known here

    @property
    def unreserved(self) -> float:
        return 1 - sum(replica.model.deployment.stage.gpus for replica in self.replicas)

    @property
    def _capacity(self) -> int:
        assert self._offer.memory_bytes
        return max(self._offer.memory_bytes - CUDA_OVERHEAD * len(self.replicas), 1)

    def step(self, now: float, seconds: float) -> None:
        active = []
        is_contended = False
        for replica in self.replicas:
            if not replica.held:
                is_contended |= replica.has_calls or (not replica.is_loaded and replica.imported_at <= now)
            elif replica.ready_at <= now:
                if not replica.is_loaded:
                    self._finish_loading(replica)
                is_contended |= not replica.admits
                if replica.has_calls:
                    active.append(replica)
        if is_contended:
            self._move_weights(now)
            active = [replica for replica in active if replica.held]
        # The GPU gives each process that has work an equal part of its time, however little that work is.
        left = seconds
        while active and left > seconds / 100:
            efficiency = 1 - _SWITCHING_COST if len(active) > 1 else 1
            stretch = len(active) / efficiency
            unused = [replica.run(now + seconds - left, left / stretch, stretch) for replica in active]
            active = [replica for replica, rest in zip(active, unused, strict=True) if not rest]
            left = sum(unused) / efficiency

    def idle_seconds(self, now: float) -> float:
        return min(
            0 if replica.has_calls or not replica.is_loaded else now - replica.used_at for replica in self.replicas
        )

    def evicted(self) -> set[str]:
        if not self._offer.host_bytes or sum(r.host_bytes for r in self.replicas) <= self._offer.host_bytes:
            return set()
        return evictions([self._tenant(replica) for replica in self.replicas], self._offer.host_bytes)

    def _move_weights(self, now: float) -> None:
        present = [replica for replica in self.replicas if replica.imported_at <= now]
        allotted = allot(now, [self._tenant(replica) for replica in present], self._capacity)
        for replica in present:
            replica.admits = bool(allotted[replica.name])
            if replica.held and not replica.admits and replica.ready_at <= now and not replica.is_running_calls:
                replica.held = 0
                replica.since = now
                copy_seconds = 0 if replica.host_bytes else self._copy_seconds(replica)
                replica.host_bytes = replica.model.weight_bytes
                self._freed_at = max(self._freed_at, now) + _SLEEP_SECONDS + copy_seconds
        free = self._capacity - sum(replica.held for replica in present)
        for replica in present:
            if not replica.held and 0 < allotted[replica.name] <= free:
                replica.held = allotted[replica.name]
                free -= replica.held
                load_seconds = replica.model.traffic.start_seconds * LOADING_SHARE
                seconds = self._copy_seconds(replica) if replica.is_loaded else load_seconds
                replica.ready_at = max(now, self._freed_at) + seconds
                replica.since = replica.ready_at

    def _finish_loading(self, replica: Replica) -> None:
        replica.is_loaded = True
        replica.held = min(replica.model.needed_bytes, replica.held)
        replica.used_at = replica.ready_at
        self._measured.add(replica.model.traffic.model)

    def _copy_seconds(self, replica: Replica) -> float:
        return _FIXED_WAKE_SECONDS + replica.model.weight_bytes / self._offer.copy_bytes_per_second

    def _tenant(self, replica: Replica) -> Tenant:
        """A model's first load takes the whole GPU. A GPU that was empty may be on a new node, so it knows no model."""
        needs = replica.model.needed_bytes if replica.model.traffic.model in self._measured else self._capacity
        return Tenant(
            replica.name,
            needs=needs,
            wants=needs,
            held=replica.held,
            has_calls=replica.has_calls or not replica.is_loaded,
            since=replica.since,
            used_at=replica.used_at,
            wake_seconds=self._copy_seconds(replica),
            host_bytes=replica.host_bytes,
            can_end=not replica.model.deployment.stage.min_replicas,
        )
