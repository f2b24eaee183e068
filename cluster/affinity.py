"""Chooses the decoder replica for a conversation, so that it finds its prefix cache."""

import hashlib
import random
from collections import OrderedDict

_MAX_REMEMBERED_KEYS = 50_000


class Affinity:
    """Each key ranks the replicas by a hash, so ingress replicas agree, and few keys move when the replicas change.

    A new key takes the less loaded of its first two replicas. After that it stays where it last ran.
    """

    def __init__(self) -> None:
        self._last_replica: OrderedDict[str, str] = OrderedDict()

    def rank(self, affinity_key: str, loads: dict[str, int], batch_size: int) -> list[str]:
        """Returns the replicas, best first. `loads` counts each one's requests, of which `batch_size` run at once."""
        salt = affinity_key or random.random()
        order = sorted(loads, key=lambda replica: hashlib.blake2b(f"{salt}:{replica}".encode()).digest())
        last = self._last_replica.get(affinity_key)
        if last in loads:
            order.sort(key=lambda replica: replica != last)
        else:
            order[:2] = sorted(order[:2], key=loads.__getitem__)
        min_load = min(loads.values())

        def is_overloaded(replica: str) -> bool:
            far_above_another = loads[replica] > min_load + max(batch_size // 4, 2)
            full_while_another_is_not = loads[replica] >= batch_size > min_load
            return far_above_another or full_while_another_is_not

        return sorted(order, key=is_overloaded)

    def remember(self, affinity_key: str, replica: str) -> None:
        if affinity_key:
            self._last_replica[affinity_key] = replica
            self._last_replica.move_to_end(affinity_key)
            if len(self._last_replica) > _MAX_REMEMBERED_KEYS:
                self._last_replica.popitem(last=False)
