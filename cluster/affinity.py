"""Which decoder replica a conversation goes to."""

import hashlib
import random
from collections import OrderedDict

_REMEMBERED = 50_000


class Affinity:
    """A topic ranks the replicas by a hash, so all ingress replicas agree, and most topics stay put as replicas change.

    A new topic takes the less loaded of its first two. It then stays wherever it last ran.
    """

    def __init__(self) -> None:
        self._last: OrderedDict[str, str] = OrderedDict()

    def rank(self, affinity_key: str, loads: dict[str, int], batch: int) -> list[str]:
        """`loads` has each replica's requests, of which it runs `batch` at once."""
        salt = affinity_key or random.random()
        order = sorted(loads, key=lambda replica: hashlib.blake2b(f"{salt}:{replica}".encode()).digest())
        if (last := self._last.get(affinity_key)) in loads:
            order.sort(key=lambda replica: replica != last)
        else:
            order[:2] = sorted(order[:2], key=loads.__getitem__)
        least = min(loads.values())

        def overloaded(replica: str) -> bool:
            return loads[replica] > least + max(batch // 4, 2) or loads[replica] >= batch > least

        return sorted(order, key=overloaded)

    def note(self, affinity_key: str, replica: str) -> None:
        if affinity_key:
            self._last[affinity_key] = replica
            self._last.move_to_end(affinity_key)
            if len(self._last) > _REMEMBERED:
                self._last.popitem(last=False)
