"""The Serve application's builder: `import_path: graphs.app:build`."""

import logging
import os
import uuid
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import serve
from ray.serve import Application

from cluster.autoscaling import POLICY, Budget
from cluster.placement import on_head, placement, rank_placement
from cluster.pools import Share
from cluster.sharing import Sharing
from deployments import proxy
from deployments.api.auth import key_digest_from_environment
from deployments.cache import CacheReplica
from deployments.decoder import DecoderReplica
from deployments.ingress import Ingress
from deployments.media import MediaReplica
from deployments.model import ModelReplica
from deployments.pipeline import PipelineReplica
from deployments.ray_private import serve_details, serve_http_host, serve_is_running
from deployments.topology import CACHE, INGRESS, MEDIA, DeploymentSpec, Topology, pipeline_deployment
from graphs.config import GraphConfig
from graphs.hub_watcher import HUB_WATCHER, HubWatcher
from graphs.layout import plan
from graphs.pipelines import pipeline_specs
from graphs.serving_defaults import for_serving
from triptych.chat.calls import Encode
from triptych.graph.kind import ModelKind, StageGroup
from triptych.runtime.devices.cores import usable_cores
from triptych.settings import ParallelSettings

logger = logging.getLogger("ray.serve")

# The ingress refuses requests at `limits.max_requests`. Serve must not hold them back before that.
_UNBOUNDED = 100_000
# What `num_replicas: auto` allows, unless `autoscaling_config` says otherwise.
_SERVE_AUTO_MAX_REPLICAS = 100
# Serve's settings for a replica whose code never blocks. Calls and their replies then stay on one event loop, and the
# garbage collector no longer stops the replica to walk through all that it has imported.
_ONE_LOOP = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
}


def build(args: dict[str, Any]) -> Application:
    config = GraphConfig.model_validate(args)
    key_digest = key_digest_from_environment()
    if serve_is_running():
        config.check_exposure(serve_http_host(), key_digest is not None)
    cluster_gpus = int(ray.cluster_resources().get("GPU", 0))
    config = for_serving(config, cluster_gpus, usable_cores())
    topology, shares = plan(config, cluster_gpus)
    specs = {spec.name: spec for spec in topology.deployments}
    app_config = _deployed_app_config(args)
    overrides = {override["name"]: override for override in app_config.get("deployments", ())}
    factory = _make_factory(config, topology, shares, cluster_gpus, app_config, overrides)
    if unset := [f"{name}={value}" for name, value in proxy.ENVIRONMENT.items() if name not in os.environ]:
        logger.warning(f"For Serve's proxy to bound its memory and recover quickly, start Ray with {' '.join(unset)}")

    on_gpus = any(spec.gpus for spec in topology.deployments)
    media = factory.deployment(MediaReplica, specs[MEDIA], target_requests=8, one_loop=on_gpus)
    apps = {MEDIA: media.bind(list(topology.models.values()), config.limits)}
    for spec in topology.deployments:
        if spec.model:
            apps[spec.name] = factory.stages(topology.models[spec.model], topology.group(spec), spec, shares[spec.name])
    encoders = {
        name: apps[topology.deployment_of(name, Encode.stage)]
        for name, kind in topology.models.items()
        if kind.model.has_encoder
    }
    cache = factory.deployment(CacheReplica, specs[CACHE], **on_head())
    apps[CACHE] = cache.bind(config.cache.max_bytes, apps[MEDIA], encoders)
    pipelines = list(pipeline_specs(config).values())
    for pipeline in pipelines:
        part = topology.only(pipeline.reachable)
        handles = {name: apps[name] for name in (MEDIA, CACHE, *(spec.name for spec in part.deployments))}
        name = pipeline_deployment(pipeline.name)
        deployment = factory.deployment(PipelineReplica, specs[name], target_requests=64)
        apps[name] = deployment.bind(pipeline, config.code_folder, part, handles, config.limits)
    if topology.waiting_for_hub:
        watcher = factory.deployment(HubWatcher, DeploymentSpec(HUB_WATCHER, 1, 1), **on_head())
        apps[HUB_WATCHER] = watcher.bind(config, topology.waiting_for_hub)

    if config.ingress.replica_limit > 1 or INGRESS in overrides:
        topology = replace(topology, build_id=uuid.uuid4().hex)
    ingress_placement = on_head() if config.ingress.replica_limit == 1 else {}
    ingress = factory.deployment(Ingress, specs[INGRESS], 64, one_loop=on_gpus, **ingress_placement)
    home = os.environ.get("TRIPTYCH_HOME") or "~/.triptych"
    max_ingresses = _max_replicas(specs[INGRESS], overrides.get(INGRESS, {}))
    cors_origins = config.ingress.cors_origins
    return ingress.bind(topology, apps, config.limits, key_digest, home, max_ingresses, pipelines, cors_origins)


def _max_replicas(spec: DeploymentSpec, override: dict[str, Any]) -> int:
    """An upper bound, since Serve's own `deployments` key may give a deployment more replicas than `args` does."""
    count = override.get("num_replicas")
    default = _SERVE_AUTO_MAX_REPLICAS if count == "auto" else count or 0
    return max(spec.max_replicas, (override.get("autoscaling_config") or {}).get("max_replicas", default))


def _deployed_app_config(args: dict[str, Any]) -> dict[str, Any]:
    """A builder is given only its `args`, but by now Serve holds the rest of its config, if that came from a file."""
    if not serve_is_running():
        return {}
    configs = (app.get("deployed_app_config") or {} for app in serve_details()["applications"].values())
    return next((config for config in configs if config.get("args") == args), {})


def _make_factory(
    config: GraphConfig,
    topology: Topology,
    shares: dict[str, Share],
    cluster_gpus: int,
    app_config: dict[str, Any],
    overrides: dict[str, Any],
) -> "_DeploymentFactory":
    """`overrides` has what the file says of each deployment under Serve's own `deployments` key."""
    policy_function = (app_config.get("autoscaling_policy") or {}).get("policy_function")
    has_policy = policy_function in (POLICY, POLICY.replace(":", "."))
    scales = False
    stages = {}
    for spec in topology.deployments:
        override = overrides.get(spec.name, {})
        if spec.scales or override.get("autoscaling_config"):
            scales = True
        gpus = (override.get("ray_actor_options") or {}).get("num_gpus") or spec.gpus
        replicas = override.get("num_replicas")
        stages[spec.name] = (spec.pool or "", gpus, replicas if isinstance(replicas, int) else spec.min_replicas)
    if scales and not has_policy:
        logger.warning(
            f"The application has no `autoscaling_policy: {{policy_function: {POLICY}}}`. Its stages will scale "
            "separately, by their requests, wake one after another, and ignore their pool's size."
        )
    pools = {name: pool.gpus for name, pool in config.pools.items()} or {"": cluster_gpus}
    budget = Budget(config.autoscaling, pools, stages, [name for name, share in shares.items() if share.is_shared])
    options = budget.options(has_policy)
    return _DeploymentFactory(options, scales and has_policy, config.limits.drain_seconds, config.sharing)


@dataclass(frozen=True)
class _DeploymentFactory:
    autoscaling_options: dict[str, Any]
    # The policy hears only from autoscaled deployments. With this, even an ingress of a fixed size counts as one.
    ingress_reports: bool
    drain_seconds: float
    sharing: Sharing

    def stages(self, kind: ModelKind, group: StageGroup, spec: DeploymentSpec, share: Share) -> Application:
        parallel = group.settings if isinstance(group.settings, ParallelSettings) else ParallelSettings()
        if group.needs_ranks:
            options = rank_placement(share, parallel.ranks, parallel.span_nodes)
        else:
            options = placement(share, parallel.span_nodes)
        if group.has_affinity and spec.max_replicas > 1:
            options["request_router_config"] = {"request_router_class": "deployments.router:AffinityRouter"}
        target = max(group.batch_size * 3 // 4, 1)
        # Only a decoder streams enough to gain, and a user's own stage may block.
        one_loop = bool(share.gpus) and group.has_affinity
        options["max_ongoing_requests"] = group.max_calls
        replica = DecoderReplica if group.has_affinity else ModelReplica
        deployment = self.deployment(replica, spec, target, one_loop, **options)
        return deployment.bind(kind, group, share.memory, self.sharing if share.is_shared else None)

    def deployment(
        self, replica: type, spec: DeploymentSpec, target_requests: int = 1, one_loop: bool = False, **options: Any
    ) -> Any:
        """Without the policy, Serve scales to `target_requests` for each replica."""
        if spec.scales or (spec.name == INGRESS and self.ingress_reports):
            options["autoscaling_config"] = {
                "min_replicas": spec.min_replicas,
                "max_replicas": spec.max_replicas,
                "target_ongoing_requests": target_requests,
                **self.autoscaling_options,
            }
        else:
            options["num_replicas"] = spec.max_replicas
        options = {"max_ongoing_requests": _UNBOUNDED} | placement(Share()) | options
        if one_loop:
            options["ray_actor_options"] = options["ray_actor_options"] | {"runtime_env": {"env_vars": _ONE_LOOP}}
        return serve.deployment(
            replica,
            name=spec.name,
            logging_config={"enable_access_log": False},
            health_check_period_s=3,
            graceful_shutdown_timeout_s=self.drain_seconds,
            **options,
        )
