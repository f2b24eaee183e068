"""The Serve application's builder: `import_path: graphs.app:build`."""

import logging
import os
import uuid
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import serve
from ray.serve import Application
from ray.serve.context import _get_global_client

from cluster.autoscaling import POLICY, Budget
from cluster.placement import on_head, placement, rank_placement
from cluster.pools import Share
from deployments import proxy
from deployments.api.auth import key_digest_from_environment
from deployments.cache import CacheReplica
from deployments.ingress import Ingress
from deployments.media import MediaReplica
from deployments.model import ModelReplica
from deployments.topology import CACHE, INGRESS, MEDIA, DeploymentSpec
from graphs.config import GraphConfig
from graphs.hub_watcher import HUB_WATCHER, HubWatcher
from graphs.layout import plan
from triptych.graph.kind import ModelKind, StageGroup
from triptych.settings import ParallelSettings

logger = logging.getLogger("ray.serve")

# The ingress turns requests away at `limits.max_requests`. Serve must not hold them back before that.
_UNBOUNDED = 100_000


def build(args: dict[str, Any]) -> Application:
    config, key_digest = GraphConfig.model_validate(args), key_digest_from_environment()
    if client := _get_global_client(raise_if_no_controller_running=False):
        config.check_exposure(client.http_config.host, key_digest is not None)
    topology, shares = plan(config, gpus := int(ray.cluster_resources().get("GPU", 0)))
    specs = {spec.name: spec for spec in topology.deployments}

    application = _application(client, args) if client else {}
    named = (application.get("autoscaling_policy") or {}).get("policy_function")
    has_policy = named in (POLICY, POLICY.replace(":", "."))
    overrides = {each["name"]: each for each in application.get("deployments", ())}
    scales = any(spec.scales or overrides.get(spec.name, {}).get("autoscaling_config") for spec in topology.deployments)
    pools = {name: pool.gpus for name, pool in config.pools.items()} or {"": gpus}
    budget = Budget(
        config.autoscaling, pools, {n.name: _held(n, overrides.get(n.name, {})) for n in topology.deployments}
    )
    if scales and not has_policy:
        logger.warning(
            f"The application has no `autoscaling_policy: {{policy_function: {POLICY}}}`. Its stages will scale "
            "separately, by their requests, wake one after another, and ignore their pool's size."
        )
    if unset := [f"{name}={value}" for name, value in proxy.ENVIRONMENT.items() if name not in os.environ]:
        logger.warning(f"For Serve's proxy to bound its memory and recover quickly, start Ray with {' '.join(unset)}")
    make = _Maker(budget.options(has_policy), scales and has_policy, config.limits.drain_seconds)

    apps = {MEDIA: make.deployment(MediaReplica, specs[MEDIA], 8).bind(list(topology.models.values()), config.limits)}
    for spec in topology.deployments:
        if spec.model:
            apps[spec.name] = make.stage(topology.models[spec.model], topology.group(spec), spec, shares[spec.name])
    encoders = {
        name: apps[topology.deployment_of(name, "encoder")]
        for name, kind in topology.models.items()
        if kind.model.has_encoder
    }
    cache = make.deployment(CacheReplica, specs[CACHE], 1, **on_head())
    apps[CACHE] = cache.bind(config.cache.max_bytes, apps[MEDIA], encoders)
    if topology.waiting_for_hub:
        watcher = make.deployment(HubWatcher, DeploymentSpec(HUB_WATCHER, 1, 1), 1, **on_head())
        apps[HUB_WATCHER] = watcher.bind(config, topology.waiting_for_hub)
    if config.ingress.replica_limit > 1 or INGRESS in overrides:
        topology = replace(topology, build_id=uuid.uuid4().hex)
    ingress = make.deployment(Ingress, specs[INGRESS], 64, **(on_head() if config.ingress.replica_limit == 1 else {}))
    return ingress.bind(topology, apps, config.limits, key_digest, os.environ.get("TRIPTYCH_HOME") or "~/.triptych")


def _application(client: Any, args: dict[str, Any]) -> dict[str, Any]:
    """A builder is given only its `args`, but by now Serve holds the rest of its config, if it came from a file."""
    configs = (app.get("deployed_app_config") or {} for app in client.get_serve_details()["applications"].values())
    return next((each for each in configs if each.get("args") == args), {})


def _held(spec: DeploymentSpec, override: dict[str, Any]) -> tuple[str, float, int]:
    """As in `Budget.stages`, with what the file says under Serve's own `deployments` key."""
    count, gpus = override.get("num_replicas"), (override.get("ray_actor_options") or {}).get("num_gpus")
    return spec.pool or "", gpus or spec.gpus, count if isinstance(count, int) else spec.min_replicas


@dataclass(frozen=True)
class _Maker:
    """With `ingress_reports`, even a fixed ingress counts as autoscaled, because the policy hears from no others."""

    scaling: dict[str, Any]
    ingress_reports: bool
    drain_seconds: float

    def stage(self, kind: ModelKind, group: StageGroup, spec: DeploymentSpec, share: Share) -> Application:
        parallel = group.settings if isinstance(group.settings, ParallelSettings) else ParallelSettings()
        if group.needs_ranks:
            options = rank_placement(share, parallel.ranks, parallel.span_nodes)
        else:
            options = placement(share, parallel.span_nodes)
        if group.has_affinity and spec.max_replicas > 1:
            options["request_router_config"] = {"request_router_class": "deployments.router:WarmRouter"}
        target = max(group.batch_size * 3 // 4, 1)
        deployment = self.deployment(ModelReplica, spec, target, max_ongoing_requests=group.max_calls, **options)
        return deployment.bind(kind, group, share.memory)

    def deployment(self, replica: type, spec: DeploymentSpec, target: int, **options: Any) -> Any:
        """Without the policy, Serve adds a replica above `target` requests for each."""
        if spec.scales or (spec.name == INGRESS and self.ingress_reports):
            bounds = {"min_replicas": spec.min_replicas, "max_replicas": spec.max_replicas}
            options["autoscaling_config"] = bounds | {"target_ongoing_requests": target} | self.scaling
        else:
            options["num_replicas"] = spec.max_replicas
        options = {"max_ongoing_requests": _UNBOUNDED} | placement(Share()) | options
        return serve.deployment(
            replica,
            name=spec.name,
            logging_config={"enable_access_log": False},
            health_check_period_s=3,
            graceful_shutdown_timeout_s=self.drain_seconds,
            **options,
        )
