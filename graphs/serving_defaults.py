"""The settings of a served graph that depend on its machines."""

from graphs.config import GraphConfig
from triptych.settings import ModelSettings, Replicas

# A `media` replica decodes on several threads, but its own Python keeps it from using more than about this many cores.
_CORES_PER_MEDIA_REPLICA = 4
_MAX_MEDIA_REPLICAS = 8


def for_serving(config: GraphConfig, cluster_gpus: int, cores: int) -> GraphConfig:
    """Decides each `placement: auto`, and gives `media` enough replicas to keep a GPU busy.

    The ingress keeps its one replica, because batches give way only to the live requests on their own replica.
    """
    if not cluster_gpus and not config.pools:
        return config
    models = {name: _placed(model) for name, model in config.models.items()}
    media = config.media
    if not media.model_fields_set and cluster_gpus:
        media = Replicas(min_replicas=min(max(cores // _CORES_PER_MEDIA_REPLICA, 1), _MAX_MEDIA_REPLICAS))
    return config.model_copy(update={"models": models, "media": media})


def _placed(model: ModelSettings) -> ModelSettings:
    """Stages go together on a GPU, unless a setting treats them apart."""
    if model.placement != "auto":
        return model
    keys = set(model.changed) - {"encoder.quantization"}
    is_apart = any(key.startswith(("encoder.", "vae.", "stages")) for key in keys)
    if is_apart or model.decoder.gpus == 0 or model.decoder.ranks > 1:
        return model
    return model.model_copy(update={"placement": "together"})
