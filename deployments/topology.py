"""The deployments of a graph, as the ingress is told of them."""

from dataclasses import dataclass

from deployments.loading import WAITS_FOR_HUB
from triptych.graph.kind import ModelKind, StageGroup

INGRESS, MEDIA, CACHE = "ingress", "media", "cache"


@dataclass(frozen=True)
class Node:
    """A deployment. Those that all models share have no `model`."""

    name: str
    min_replicas: int
    max_replicas: int
    model: str | None = None
    stages: tuple[str, ...] = ()
    pool: str | None = None
    gpus: float = 0.0

    @property
    def scales(self) -> bool:
        return self.min_replicas < self.max_replicas


@dataclass(frozen=True)
class Topology:
    """`failures` has the cause for each model that could not even be planned. Those have no deployments.

    `parents` has each adapter's model. `build_id` is set if the ingress may have several replicas.
    """

    models: dict[str, ModelKind]
    failures: dict[str, str]
    nodes: list[Node]
    parents: dict[str, str]
    build_id: str | None = None

    @property
    def waiting_for_hub(self) -> set[str]:
        return {name for name, failure in self.failures.items() if WAITS_FOR_HUB in failure}

    def group(self, node: Node) -> StageGroup:
        assert node.model
        return next(group for group in self.models[node.model].groups if group.stages == node.stages)

    def host(self, model: str, stage: str) -> str:
        return next(node.name for node in self.nodes if node.model == model and stage in node.stages)
