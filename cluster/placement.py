"""Turns a replica's share of the GPUs into the options by which Serve places it."""

from typing import Any

from cluster.pools import Share

# Ray's CPUs only decide what fits on a node. Stages set their own threads.
_REPLICA_CPUS = 0.1


def placement(share: Share, span_nodes: bool = False) -> dict[str, Any]:
    """A replica holds its own GPUs. With `span_nodes`, a placement group holds them for the engine's workers."""
    actor: dict[str, Any] = {"num_cpus": _REPLICA_CPUS}
    if share.gpus and span_nodes:
        # vLLM wants a bundle for each GPU. The replica lives in the first, beside the first worker.
        bundle = _gpu_bundle(share)
        bundles = [bundle | {"CPU": _REPLICA_CPUS}] + [bundle] * (int(share.gpus) - 1)
        return {"ray_actor_options": actor, "placement_group_bundles": bundles, "placement_group_strategy": "PACK"}
    if share.gpus:
        actor["num_gpus"] = share.gpus
        if share.accelerator:
            actor["accelerator_type"] = share.accelerator
    return {"ray_actor_options": actor}


def on_head() -> dict[str, Any]:
    """Pins a deployment's only replica to the head, since workers come and go. A head often offers no CPUs."""
    return {"ray_actor_options": {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}}


def rank_placement(share: Share, ranks: int, span_nodes: bool) -> dict[str, Any]:
    """A placement group with a bundle for each rank. The replica is rank 0, and starts the other ranks."""
    bundle = {"CPU": _REPLICA_CPUS} | (_gpu_bundle(share) if share.gpus else {})
    return {
        "ray_actor_options": {"num_cpus": _REPLICA_CPUS, "num_gpus": bundle.get("GPU", 0)},
        "placement_group_bundles": [bundle] * ranks,
        "placement_group_strategy": "PACK" if span_nodes else "STRICT_PACK",
    }


def _gpu_bundle(share: Share) -> dict[str, float]:
    return {"GPU": 1.0} | ({f"accelerator_type:{share.accelerator}": 0.001} if share.accelerator else {})
