"""The Serve application's builder: `import_path: graphs.app:build`."""

import os
from typing import Any

import ray
from ray import serve
from ray.serve import Application
from ray.serve.context import _get_global_client

from cluster.placement import placement, rank_placement
from cluster.pools import Share
from deployments.api.auth import key_digest_from_environment
from deployments.cache import CacheReplica
from deployments.image_model import ImageReplica
from deployments.ingress import Ingress
from deployments.media import MediaReplica
from deployments.model import ModelReplica
from deployments.topology import CACHE, INGRESS, MEDIA, Node
from graphs.config import GraphConfig
from graphs.plan import plan
from triptych.model import Model
from triptych.settings import ParallelSettings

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
            apps[node.name] = _model_deployment(topology.models[node.model], node, shares[node.name])
    encoders = {
        name: apps[topology.host(name, "encoder")] for name, model in topology.models.items() if model.has_encoder
    }
    apps[CACHE] = _deployment(CacheReplica, nodes[CACHE], 1).bind(config.cache.max_bytes, apps[MEDIA], encoders)
    home = os.environ.get("TRIPTYCH_HOME") or "~/.triptych"
    return _deployment(Ingress, nodes[INGRESS], 64).bind(topology, apps, config.limits, key_digest, home)


def _model_deployment(model: Model, node: Node, share: Share) -> Application:
    settings = model.settings.stage(node.stages[-1])
    batch = getattr(settings, "max_running", 16)
    # Twice a batch keeps the next one ready. The rest wait at the caller, for whichever replica frees up first.
    most = 2 * (model.settings.decoder.max_running if "decoder" in node.stages else batch)
    if "diffusion" in node.stages:
        # Four batches' images may be waiting there, and a live one must still get in to pass them.
        most = max(most, 64 * batch)
    parallel = settings if isinstance(settings, ParallelSettings) else ParallelSettings()
    if model.draws and parallel.ranks > 1:
        place = rank_placement(share, parallel.ranks, parallel.span_nodes)
    else:
        place = placement(share, parallel.span_nodes)
    deployment = _deployment(ImageReplica if model.draws else ModelReplica, node, max(batch * 3 // 4, 1), most, place)
    return deployment.bind(model, node.stages, share.memory)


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
