"""The Serve application's builder: `import_path: graphs.app:build`."""

import os
from typing import Any

import ray
from ray import serve
from ray.serve import Application
from ray.serve.context import _get_global_client

from cluster.placement import placement
from cluster.pools import Share
from deployments.api.auth import key_digest_from_environment
from deployments.cache import CacheReplica
from deployments.ingress import Ingress
from deployments.media import MediaReplica
from deployments.model import ModelReplica
from deployments.topology import CACHE, INGRESS, MEDIA, Node
from graphs.config import GraphConfig
from graphs.plan import plan

# The ingress turns requests away at `limits.max_requests`. Serve must not hold them back before that.
_UNBOUNDED = 100_000


def build(args: dict[str, Any]) -> Application:
    config, key_digest = GraphConfig.model_validate(args), key_digest_from_environment()
    if client := _get_global_client(raise_if_no_controller_running=False):
        config.check_exposure(client.http_config.host, key_digest is not None)
    topology, shares = plan(config, int(ray.cluster_resources().get("GPU", 0)))
    nodes = {node.name: node for node in topology.nodes}

    apps = {MEDIA: _deployment(MediaReplica, nodes[MEDIA], 8).bind(list(topology.models.values()), config.limits)}
    for node in topology.nodes:
        if node.model:
            model, share = topology.models[node.model], shares[node.name]
            batch = model.settings.decoder.max_running if "decoder" in node.stages else 16
            # Twice a batch keeps the next one ready. The rest wait at the caller, for whichever replica frees up first.
            place = placement(share, "decoder" in node.stages and model.settings.decoder.span_nodes)
            deployment = _deployment(ModelReplica, node, max(batch * 3 // 4, 1), 2 * batch, place)
            apps[node.name] = deployment.bind(model, node.stages, share.memory)
    encoders = {node.model: apps[node.name] for node in topology.nodes if "encoder" in node.stages}
    apps[CACHE] = _deployment(CacheReplica, nodes[CACHE], 1).bind(config.cache.max_bytes, apps[MEDIA], encoders)
    home = os.environ.get("TRIPTYCH_HOME") or "~/.triptych"
    return _deployment(Ingress, nodes[INGRESS], 64).bind(topology, apps, config.limits, key_digest, home)


def _deployment(replica: type, node: Node, target: int, most: int = _UNBOUNDED, place: Any = None) -> Any:
    """`target` is the requests a replica above which Serve adds one, and `most` is how many one may accept."""
    scaling: dict[str, Any] = {"num_replicas": node.max_replicas}
    if node.min_replicas < node.max_replicas:
        scaling = {
            "autoscaling_config": {
                "min_replicas": node.min_replicas,
                "max_replicas": node.max_replicas,
                "target_ongoing_requests": target,
                "upscale_delay_s": 5,
                "downscale_delay_s": 300,
            }
        }
    return serve.deployment(
        replica,
        name=node.name,
        max_ongoing_requests=most,
        logging_config={"enable_access_log": False},
        health_check_period_s=3,
        **scaling,
        **(place or placement(Share())),
    )
