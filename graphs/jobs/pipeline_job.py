"""`triptych run`: a config's pipeline as a job."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.data import Dataset

from cluster.pools import Pool
from deployments.actor_pool import ActorPool
from deployments.topology import DeploymentSpec
from graphs.config import GraphConfig
from graphs.jobs.budget import actors_within_budget
from graphs.jobs.job import ConfiguredJob, read_config
from graphs.jobs.pipeline import ACTOR_OPTIONS, actor_pool, check_fits_one_node, plan_job
from graphs.jobs.pipeline_actors import PipelineActor
from graphs.jobs.served_pipeline import served_pipeline_job
from graphs.layout import resolve_models
from graphs.pipelines import load_pipeline
from triptych.documents.no_model import NoModel
from triptych.errors import JobError, Unavailable
from triptych.graph.kind import ModelKind
from triptych.jobs.job import model_settings
from triptych.pipelines.job import PipelineJob
from triptych.pipelines.own_stage import OwnStage

# The rows that a worker runs at once, unless `max_rows` says otherwise. Each holds its files, and perhaps their pixels.
_GPU_ROWS = 64
_CPU_ROWS = 16
_CLUSTER = "the cluster"


def pipeline_job(config_file: str | Path | None, name: str, url: str | None = None) -> ConfiguredJob:
    config = read_config(config_file, with_pipelines=True)
    if url:
        return served_pipeline_job(config, name, url)
    try:
        _, spec = load_pipeline(config, name)
    except ValueError as error:
        raise JobError(str(error)) from None
    config = config.only(spec.reachable).model_copy(update={"pipelines": {name: spec.settings}})
    topology = resolve_models(config)
    if topology.failures:
        raise JobError(next(iter(topology.failures.values())))
    kinds = topology.models
    versions = {key: _version(kind) for key, kind in kinds.items()}
    job = PipelineJob(NoModel(), config.limits, None, name, spec.signature, tuple(kinds.values()), versions)
    return ConfiguredJob(job, config, partial(_operators, job, config, []))


def _version(kind: ModelKind) -> dict[str, Any]:
    if isinstance(kind, OwnStage):
        return kind.settings.model_dump(mode="json", include={"source", "args"})
    return model_settings(kind, None)


def _operators(
    job: PipelineJob, config: GraphConfig, started: list[ActorPool], rows: Dataset, block_rows: int
) -> Dataset:
    """Starts the models' actors, and waits until they have loaded. `started` keeps them alive for the job."""
    resources = ray.cluster_resources()
    cluster_gpus = int(resources.get("GPU", 0))
    topology, shares = plan_job(config, cluster_gpus)
    specs = [spec for spec in topology.deployments if spec.model]
    # The actors are not scaled, so without pools, the cluster's GPUs are the budget.
    sizes = actors_within_budget(*_with_one_pool(specs, config, cluster_gpus))
    pools: dict[str, dict[str, ActorPool]] = {name: {} for name in topology.models}
    for spec in specs:
        assert spec.model
        group = topology.group(spec)
        check_fits_one_node(group)
        started.append(ActorPool(topology.models[spec.model], group, shares[spec.name], sizes[spec.name]))
        pools[spec.model] |= dict.fromkeys(group.stages, started[-1])
    try:
        for pool in started:
            pool.wait_until_loaded()
    except Unavailable as error:
        raise JobError(error.message) from None

    settings = config.pipelines[job.pipeline]
    # The workers decode the images too. Without a GPU, the models need most of the cores.
    on_gpu = any(share.gpus for share in shares.values())
    default_workers = max(int(resources["CPU"]) // (4 if on_gpu else 8), 1)
    has_count = settings.model_fields_set & {"min_replicas", "max_replicas"}
    workers = settings.replica_limit if has_count else default_workers
    max_rows = settings.max_rows or (_GPU_ROWS if on_gpu else _CPU_ROWS)
    block_rows = min(block_rows, max(max_rows // 4, 1))
    rows = rows.repartition(target_num_rows_per_block=block_rows)
    compute = actor_pool(workers, workers, max_rows // block_rows)
    arguments = [job, config, topology, pools]
    return rows.map_batches(PipelineActor, fn_constructor_args=arguments, compute=compute, **ACTOR_OPTIONS)


def _with_one_pool(
    specs: list[DeploymentSpec], config: GraphConfig, cluster_gpus: int
) -> tuple[list[DeploymentSpec], dict[str, Pool]]:
    if config.pools or not cluster_gpus:
        return specs, config.pools
    return [replace(spec, pool=_CLUSTER) for spec in specs], {_CLUSTER: Pool(gpus=cluster_gpus)}
