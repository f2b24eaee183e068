"""The deployments of a graph, as the builder describes them to the ingress."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self

from deployments.loading import WAITS_FOR_HUB
from triptych.chat.calls import CACHE
from triptych.graph.kind import ModelKind, StageGroup
from triptych.graph.media_stage import MEDIA

__all__ = ["CACHE", "INGRESS", "MEDIA", "DeploymentSpec", "Topology", "deployment_prefix", "pipeline_deployment"]

INGRESS = "ingress"


def deployment_prefix(model: str) -> str:
    """What the names of a model's deployments begin with. Serve puts those in file names, so they hold no slash."""
    return f"{model.replace('/', '--')}-"


def pipeline_deployment(pipeline: str) -> str:
    return f"{pipeline}-pipeline"


@dataclass(frozen=True)
class DeploymentSpec:
    """A deployment that all models share has no `model`, and nor has a pipeline's. `gpus` are for each replica."""

    name: str
    min_replicas: int
    max_replicas: int
    model: str | None = None
    stages: tuple[str, ...] = ()
    pool: str | None = None
    gpus: float = 0.0
    pipeline: str | None = None

    @property
    def scales(self) -> bool:
        return self.min_replicas < self.max_replicas


@dataclass(frozen=True)
class Topology:
    models: dict[str, ModelKind]
    # The cause for each model whose config could not be resolved. Such a model has no deployments.
    failures: dict[str, str]
    deployments: list[DeploymentSpec]
    # Each adapter's model.
    parents: dict[str, str]
    # It is set if the ingress may have several replicas.
    build_id: str | None = None
    # Each alias's model.
    aliases: dict[str, str] = field(default_factory=dict)

    def only(self, models: Collection[str]) -> Self:
        """The part of the graph that serves these models."""
        return replace(
            self,
            models={name: kind for name, kind in self.models.items() if name in models},
            failures={name: cause for name, cause in self.failures.items() if name in models},
            deployments=[spec for spec in self.deployments if spec.model in models],
            parents={name: model for name, model in self.parents.items() if model in models},
            aliases={name: model for name, model in self.aliases.items() if model in models},
        )

    def model_of(self, name: str) -> str:
        """The model that serves a request's `model`, which may be an adapter or an alias."""
        return self.parents.get(name) or self.aliases.get(name, name)

    @property
    def waiting_for_hub(self) -> set[str]:
        return {name for name, failure in self.failures.items() if WAITS_FOR_HUB in failure}

    def group(self, spec: DeploymentSpec) -> StageGroup:
        assert spec.model
        return next(group for group in self.models[spec.model].groups if group.stages == spec.stages)

    def deployment_of(self, model: str, stage: str) -> str:
        return next(spec.name for spec in self.deployments if spec.model == model and stage in spec.stages)
