"""Serve's router for a decoder with several replicas. A call's `session_id` is its affinity key."""

from typing import Any

from ray.serve.request_router import RequestRouter

from cluster.affinity import Affinity
from deployments.ray_private import PerCallFIFOMixin


class AffinityRouter(PerCallFIFOMixin, RequestRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._affinity = Affinity()
        self._loads: dict[str, int] = {}

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        # Serve forgets a load that has not changed for ten seconds, as with long streams. Our last count then stands.
        cached = {name: self.replica_queue_len_cache.get(replica.replica_id) for name, replica in replicas.items()}
        self._loads = {name: self._loads.get(name, 0) if load is None else load for name, load in cached.items()}
        affinity_key = ""
        if pending_request:
            pending_request.routing_context.should_backoff = True
            affinity_key = pending_request.metadata.session_id
        batch_size = candidate_replicas[0].max_ongoing_requests // 2  # A replica accepts two batches.
        return [[replicas[name]] for name in self._affinity.rank(affinity_key, self._loads, batch_size)]

    def on_request_routed(self, pending_request: Any, replica_id: Any, result: Any) -> None:
        self._affinity.remember(pending_request.metadata.session_id, replica_id.unique_id)
        self._loads[replica_id.unique_id] = self.replica_queue_len_cache.get(replica_id) or 1

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        if self._loads.get(replica_id.unique_id):
            self._loads[replica_id.unique_id] -= 1
