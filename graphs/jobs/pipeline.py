"""A job's stages as Ray Data operators: split, prepare on CPUs, encode, decode."""

import math
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset

from cluster.placement import placement
from graphs.jobs.actors import WORK, Prepare, RunModel, SplitPages, works_of
from graphs.jobs.job import Job
from graphs.layout import plan
from triptych.errors import JobError
from triptych.jobs.results import RESULTS

TABLES: dict[str, Any] = {"batch_format": "pyarrow", "batch_size": None, "zero_copy_batch": True}
# Actors reserve no CPU, so that the tasks which feed them always find one, even on a machine that has only one.
LIGHT: dict[str, Any] = {"num_cpus": 0.1}
_ACTOR: dict[str, Any] = {"num_cpus": 0}


def run_stages(rows: Dataset, job: Job, block_rows: int) -> Dataset:
    """From rows with a `WORK` column to rows with the task's results. They move on in blocks of `block_rows`."""
    cluster = ray.cluster_resources()
    try:
        topology, shares = plan(job.config, int(cluster.get("GPU", 0)))
    except ValueError as error:
        raise JobError(str(error)) from None
    if topology.failures:
        raise JobError(next(iter(topology.failures.values())))
    decoder, on_gpu = job.steps.model.settings.decoder, any(share.gpus for share in shares.values())
    if decoder.span_nodes:
        raise JobError("a job's decoder must fit one node; turn span_nodes off")
    # On CPUs, the model needs the cores more.
    automatic = max(int(cluster["CPU"]) // (2 if on_gpu else 8), 1)
    workers = job.config.media.replica_limit if job.config.media.model_fields_set else automatic

    def small(rows: Dataset) -> Dataset:
        return rows.repartition(target_num_rows_per_block=block_rows)

    if job.task == "parse":
        splitters = ActorPoolStrategy(size=math.ceil(workers / 4))
        rows = small(rows).map_batches(SplitPages, fn_constructor_args=[job], compute=splitters, **TABLES, **_ACTOR)
    rows = small(rows).map_batches(
        Prepare, fn_constructor_args=[job], compute=_pool(workers, workers, 16, block_rows), **TABLES, **_ACTOR
    )
    # Ray insists on a size where there are GPUs.
    sized: dict[str, Any] = TABLES | {"batch_size": block_rows}
    for node in (node for node in topology.deployments if node.model):
        # Twice a batch keeps the next one ready. An encoder's rows hold their pixels, so it takes fewer.
        room = 2 * decoder.max_running if "decoder" in node.stages else 32 if on_gpu else 4
        rows = rows.map_batches(
            RunModel,
            fn_constructor_args=[job, node.stages, shares[node.name].memory],
            compute=_pool(max(node.min_replicas, 1), node.max_replicas, room, block_rows),
            **sized,
            **placement(shares[node.name])["ray_actor_options"] | _ACTOR,
        )
    return rows.map_batches(partial(_as_columns, schema=RESULTS[job.task]), **TABLES, **LIGHT)


def _pool(least: int, most: int, rows: int, block_rows: int) -> ActorPoolStrategy:
    blocks = max(rows // block_rows, 2)
    return ActorPoolStrategy(
        min_size=least, max_size=most, max_concurrent_calls_per_actor=blocks, max_tasks_in_flight_per_actor=blocks
    )


def _as_columns(table: pa.Table, schema: pa.Schema) -> pa.Table:
    results = pa.Table.from_pylist([work.fields for work in works_of(table)], schema)
    for name in schema.names:
        table = table.append_column(name, results[name])
    return table.drop_columns([WORK])
