"""Hands a job's items to Ray Data, a few thousand ahead of its results, so that its memory stays flat."""

import pickle
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
from ray.data import Dataset, TaskPoolStrategy

from graphs.jobs.actors import with_work
from graphs.jobs.pipeline import TASK_OPTIONS
from triptych.errors import JobError
from triptych.jobs.inputs import with_contents
from triptych.jobs.items import Item
from triptych.jobs.work import Work

# A partition is the items that one Ray task reads, and it passes them on in tables of a few rows.
_PARTITION_ITEMS = 1024
_PARTITION_BYTES = 2**25
_TABLE_ITEMS = 16
# Each partition of embedded items reads their file from its start, so those partitions are large.
_EMBEDDED_PARTITION_ITEMS = 65_536
# For each GPU, or for as many CPUs as would keep up with one.
_ITEMS_AHEAD = 4096
_CPUS_PER_GPU = 32
_POLL_SECONDS = 0.05


class Feed:
    """Each partition is a file on the driver's node, which a task there reads once `release` has renamed it.

    The files stay until `close`, so Ray can read them again to rebuild the rows that were lost with another node.
    """

    def __init__(self, items: Iterable[Item]) -> None:
        context = ray.get_runtime_context()
        session = Path(context.get_temp_dir(), context.get_session_name())
        self._folder = tempfile.TemporaryDirectory(prefix="triptych-feed-", dir=session)
        self._waiting: deque[tuple[Path, int]] = deque()
        for number, partition in enumerate(_partitions(items)):
            path = Path(self._folder.name, f"{number}.waiting")
            path.write_bytes(pickle.dumps(partition))
            self._waiting.append((path, len(partition)))
        self._paths = [str(path.with_suffix("")) for path, _ in self._waiting]
        self._released = 0
        resources = ray.cluster_resources()
        self._max_ahead = _ITEMS_AHEAD * max(resources.get("GPU", 0), resources.get("CPU", 0) / _CPUS_PER_GPU, 1)
        self.release(finished=0)

    def release(self, finished: int) -> None:
        """`finished` is how many of the items have their results."""
        while self._waiting and self._released - finished < self._max_ahead:
            path, count = self._waiting.popleft()
            path.rename(path.with_suffix(""))
            self._released += count

    def dataset(self, schema: pa.Schema) -> Dataset:
        """It has each item's `Work`, and the item's fields that `schema` names."""
        node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        on_driver: dict[str, Any] = TASK_OPTIONS | {"num_cpus": 0, "label_selector": node}
        paths = ray.data.from_arrow([pa.table({"path": [path]}) for path in self._paths])
        partitions = paths.map_batches(_read_released, compute=TaskPoolStrategy(size=1), **on_driver)
        return partitions.map_batches(partial(_as_rows, schema=schema), **TASK_OPTIONS)

    def close(self) -> None:
        self._folder.cleanup()


def _partitions(items: Iterable[Item]) -> Iterator[list[Item]]:
    for container, group in groupby(items, lambda item: item.origin if item.is_embedded else ""):
        max_items = _EMBEDDED_PARTITION_ITEMS if container else _PARTITION_ITEMS
        partition: list[Item] = []
        size = 0
        for item in group:
            if len(partition) == max_items or size > _PARTITION_BYTES:
                yield partition
                partition = []
                size = 0
            partition.append(item)
            size += len(pickle.dumps(item))
        yield partition


def _read_released(table: pa.Table) -> Iterator[pa.Table]:
    for path in map(Path, table["path"].to_pylist()):
        while not path.exists():
            if not path.parent.exists():
                raise JobError("the job has stopped")
            time.sleep(_POLL_SECONDS)
        yield pa.table({"items": pa.array([path.read_bytes()], pa.large_binary())})


def _as_rows(table: pa.Table, schema: pa.Schema) -> Iterator[pa.Table]:
    for partition in table["items"]:
        items = with_contents(pickle.loads(partition.as_buffer()))
        while chunk := list(islice(items, _TABLE_ITEMS)):
            fields = [{name: getattr(item, name) for name in schema.names} for item in chunk]
            work = (Work(f"{item.source}\n{item.version}", item) for item in chunk)
            yield with_work(pa.Table.from_pylist(fields, schema), work)
