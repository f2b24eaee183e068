"""Serve's router for a decoder with several replicas. A call's `session_id` is its topic."""

from typing import Any

from ray.serve.request_router import FIFOMixin, RequestRouter

from cluster.affinity import Affinity


class WarmRouter(FIFOMixin, RequestRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._affinity, self._loads = Affinity(), dict[str, int]()

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        # Serve forgets a load that has not changed for ten seconds, as with long streams.
        known = {name: self.replica_queue_len_cache.get(each.replica_id) for name, each in replicas.items()}
        self._loads = {name: self._loads.get(name, 0) if load is None else load for name, load in known.items()}
        if pending_request:
            pending_request.routing_context.should_backoff = True
        affinity_key = pending_request.metadata.session_id if pending_request else ""
        # A replica accepts two batches.
        ranked = self._affinity.rank(affinity_key, self._loads, candidate_replicas[0].max_ongoing_requests // 2)
        return [[replicas[name]] for name in ranked]

    def on_request_routed(self, pending_request: Any, replica_id: Any, result: Any) -> None:
        self._affinity.note(pending_request.metadata.session_id, replica_id.unique_id)
        self._loads[replica_id.unique_id] = self.replica_queue_len_cache.get(replica_id) or 1

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        if self._loads.get(replica_id.unique_id):
            self._loads[replica_id.unique_id] -= 1

    def _get_pending_request_matching_metadata(self, request_metadata: Any = None) -> Any:
        """Serve's own match is by an id that all the calls of one HTTP request share, such as a document's pages."""
        waiting = self._pending_requests_to_fulfill
        return next((each for each in waiting if each.metadata is request_metadata and not each.future.done()), None)
