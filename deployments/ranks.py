"""A sharded replica's other ranks, as actors in its placement group. Serve ends them together with the replica."""

import logging
import os
import secrets
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import get_current_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from triptych.runtime.devices.ranks import Ranks

logger = logging.getLogger("ray.serve")


class _Rank:
    def __init__(self, rank: int, size: int) -> None:
        self._ranks = Ranks(rank, size)

    def ping(self) -> None:
        """Returns once the actor has started, and fails if it has died."""

    def join(self, address: str, on_gpu: bool) -> None:
        self._ranks.join(address, on_gpu)

    def obey(self, message: bytes) -> None:
        try:
            self._ranks.execute(message)
        except Exception:
            # The first rank may be waiting for this one's part of a sum, and notices only a closed connection.
            logger.exception("Rank %d failed", self._ranks.rank)
            os._exit(1)


class RankGroup:
    """The replica is rank 0, in the first bundle."""

    def __init__(self, size: int, on_gpu: bool, span_nodes: bool) -> None:
        self._actors: list[Any] = []
        for rank in range(1, size):
            strategy = PlacementGroupSchedulingStrategy(get_current_placement_group(), rank)  # type: ignore[arg-type]
            actor: Any = ray.remote(_Rank)
            self._actors.append(
                actor.options(num_cpus=0, num_gpus=on_gpu, scheduling_strategy=strategy).remote(rank, size)
            )
        self.ranks = Ranks(0, size, [partial(_send, actor) for actor in self._actors])
        self._pings = [actor.ping.remote() for actor in self._actors]
        if self._actors:
            ray.get(self._pings)
            address = _rendezvous_address(span_nodes)
            joined = [actor.join.remote(address, on_gpu) for actor in self._actors]
            self.ranks.join(address, on_gpu)
            ray.get(joined)

    def check_health(self) -> None:
        """It never waits for a ping, so a rank's death shows at the next check."""
        self.ranks.check_health()
        for index, ping in enumerate(self._pings):
            if ray.wait([ping], timeout=0)[0]:
                ping.future().result()
                self._pings[index] = self._actors[index].ping.remote()

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._actors:
            self.ranks.leave()


def _send(actor: Any, message: bytes) -> Callable[[], object]:
    return partial(ray.get, actor.obey.remote(message))


def _rendezvous_address(span_nodes: bool) -> str:
    if not span_nodes:
        return (Path(ray.get_runtime_context().get_temp_dir()) / f"triptych-ranks-{secrets.token_hex(8)}").as_uri()
    host = ray.util.get_node_ip_address()
    with socket.create_server((host, 0)) as probe:
        return f"tcp://{host}:{probe.getsockname()[1]}"
