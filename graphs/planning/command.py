"""`triptych plan`: the table, the plot, and a config that serves the best plan."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from rich.console import Console

from cluster.planning import report
from cluster.planning.files import Cost, Profile, Traffic, read
from cluster.planning.search import ON_TIME, Plan, plans
from deployments.topology import CACHE, INGRESS, MEDIA
from graphs.config import GraphConfig
from graphs.serve_file import read_serve_file
from triptych.settings import ModelSettings, Replicas, StageSettings

_PLACING = {"pool", "gpus", "gpu_memory", *Replicas.model_fields}
_SHARDING = {"tensor_parallel", "span_nodes"}
# What one replica of each is given.
_INGRESS_REQUESTS, _MEDIA_CORES = 512, 2


def run(traffic_file: Path, profile_files: list[Path], config_file: Path | None, output: Path) -> None:
    """Raises ValueError with a message for the operator."""
    traffic, profiles = read(Traffic, traffic_file), [read(Profile, path) for path in profile_files]
    schema, config = read_serve_file(config_file, None, None)
    if traffic.model not in config.models:
        raise ValueError(f"the traffic is for '{traffic.model}', but the config has {', '.join(config.models)}")
    if config_file and (output / "serve_config.yaml").resolve() == config_file.resolve():
        raise ValueError(f"the plan's config would replace {config_file}; choose another --output")
    output.mkdir(parents=True, exist_ok=True)
    console = Console(highlight=False, markup=False)
    with console.status("Simulating"):
        best, *others = plans(traffic, profiles, config.models[traffic.model])
    console.print(report.table([best, *others]))
    if best.day.on_time < ON_TIME:
        raise ValueError(
            f"no plan answers {ON_TIME:.0%} of the requests within {traffic.p95_seconds:g} s. Allow more time or GPUs"
        )
    report.plot(best, traffic, output / "plan.png")
    document = schema.model_dump(mode="json", exclude_unset=True)
    (application,) = document["applications"]
    application["args"] = _args(best, traffic, profiles[0], config)
    overrides = application.pop("deployments", [])
    if kept := [each for each in overrides if each["name"] in (INGRESS, MEDIA, CACHE)]:
        application["deployments"] = kept
    (output / "serve_config.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
    console.print(f"\nThe first plan is in {output / 'serve_config.yaml'}, and its day in {output / 'plan.png'}")
    left_out = [f"the model {name}" for name in config.models if name != traffic.model]
    left_out += [f"Serve's options for {each['name']}" for each in overrides if each not in kept]
    if left_out := left_out + ["rewrite"] * bool(config.models[traffic.model].rewrite):
        console.print(f"That config leaves out {', '.join(left_out)}.")
    if application["args"]["ingress"]["max_replicas"] > 1:
        console.print(
            "It has several ingress replicas, so batches need TRIPTYCH_HOME on a volume that all nodes share."
        )


def _args(plan: Plan, traffic: Traffic, profile: Profile, config: GraphConfig) -> dict[str, Any]:
    """The config's own, but for the one model alone."""
    costs = [profile.stages.get("media", {}).get(kind, Cost()).work for kind in traffic.kinds]
    cores = float((traffic.rates(np.array(list(traffic.hours)) * 3600) @ costs).max())
    args = config.model_dump(mode="json", exclude_unset=True)
    ingresses = max(math.ceil(plan.day.most_requests / _INGRESS_REQUESTS), 1)
    room = max(math.ceil(2 * plan.day.most_requests / ingresses), config.limits.max_requests)
    return args | {
        "pools": {pool: {"accelerator": pool, "gpus": size} for pool, size in report.pool_sizes(plan).items()},
        "autoscaling": plan.day.hosts[0].stage.rules.model_dump(),
        "models": {traffic.model: _model(plan, config.models[traffic.model])},
        "media": {"max_replicas": max(math.ceil(cores / _MEDIA_CORES), 1)},
        "ingress": {"max_replicas": ingresses},
        "limits": args.get("limits", {}) | {"max_requests": room},
    }


def _model(plan: Plan, settings: ModelSettings) -> dict[str, Any]:
    hosts = {host.name for host in plan.day.hosts}
    stages = [key for key, value in settings if isinstance(value, StageSettings)]
    placing: dict[str, Any] = {stage: _PLACING if stage in hosts else _PLACING | _SHARDING for stage in stages}
    model = settings.model_dump(mode="json", exclude_unset=True, exclude={"rewrite": True, **placing})
    for host, most in zip(plan.day.hosts, plan.day.replicas.max(axis=0).tolist(), strict=True):
        placed = {"pool": host.stage.pool, "gpus": host.stage.gpus, "min_replicas": 0, "max_replicas": max(most, 1)}
        model[host.name] = model.get(host.name, {}) | placed
    return {key: value for key, value in model.items() if value != {}} | {"placement": plan.placement}
