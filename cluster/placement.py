"""A replica's share, as the options by which Serve places it."""

from typing import Any

from cluster.pools import Share

# Ray's CPUs only decide what fits on a node. Stages set their own threads.
_REPLICA_CPUS = 0.1


def placement(share: Share, span_nodes: bool = False) -> dict[str, Any]:
    """A replica holds its GPUs itself, on one node. With `span_nodes`, a group holds them, for its engine's workers."""
    actor: dict[str, Any] = {"num_cpus": _REPLICA_CPUS}
    if share.gpus and span_nodes:
        # vLLM wants a bundle for each GPU. The replica lives in the first, beside the first worker.
        bundle = {"GPU": 1.0} | ({f"accelerator_type:{share.accelerator}": 0.001} if share.accelerator else {})
        bundles = [bundle | {"CPU": _REPLICA_CPUS}] + [bundle] * (int(share.gpus) - 1)
        return {"ray_actor_options": actor, "placement_group_bundles": bundles, "placement_group_strategy": "PACK"}
    if share.gpus:
        actor["num_gpus"] = share.gpus
        if share.accelerator:
            actor["accelerator_type"] = share.accelerator
    return {"ray_actor_options": actor}
