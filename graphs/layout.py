"""From a config to the graph's deployments and their share of the GPUs."""

from cluster.pools import Demand, Share, divide
from deployments.loading import failure_message
from deployments.topology import CACHE, INGRESS, MEDIA, Node, Topology
from graphs.config import GraphConfig
from triptych.errors import load_failure
from triptych.models.model import Model
from triptych.runtime.checkpoints.source import is_hub_outage
from triptych.settings import StageName


def plan(config: GraphConfig, cluster_gpus: int) -> tuple[Topology, dict[str, Share]]:
    models, failures = {}, {}
    for name, settings in config.models.items():
        try:
            models[name] = Model.resolve(name, settings)
        except Exception as error:
            # Of the failures here, only an outage is tried again: see `HubWatcher`.
            failures[name] = failure_message(name, error) if is_hub_outage(error) else load_failure(name, error).message

    hosts = [(model, stages, _demand(model, stages)) for model in models.values() for stages in model.stage_groups]
    shares = divide([demand for _, _, demand in hosts], config.pools, cluster_gpus)
    nodes = [
        Node(INGRESS, config.ingress.min_replicas, config.ingress.replica_limit),
        Node(MEDIA, config.media.min_replicas, config.media.replica_limit),
        Node(CACHE, 1, 1),
    ]
    for model, stages, demand in hosts:
        share, replicas = shares[demand.deployment], demand.settings
        nodes.append(
            Node(
                demand.deployment,
                replicas.min_replicas,
                replicas.replica_limit,
                model.name,
                stages,
                share.pool,
                share.gpus,
            )
        )
    parents = {adapter: name for name, settings in config.models.items() for adapter in settings.adapters}
    return Topology(models, failures, nodes, parents), shares


def _demand(model: Model, stages: tuple[StageName, ...]) -> Demand:
    return Demand(f"{model.name}-{stages[-1]}", model.name, _weight(model, stages), model.settings.stage(stages[-1]))


def _weight(model: Model, stages: tuple[StageName, ...]) -> int:
    """A decoder needs room for its KV cache. A denoiser is larger still, unless it can be offloaded."""
    if not model.draws:
        return 3 if "decoder" in stages else 1
    return 8 if {"decoder", "diffusion"} & set(stages) and model.settings.diffusion.cpu_offload == "none" else 3
