"""An image model's settings, completed from its checkpoint."""

from triptych.errors import LoadError
from triptych.imagegen.backend import ImageBackend
from triptych.runtime.checkpoints.config import quantization_config
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import ModelSettings, ParallelSettings, StageSettings

_OTHER_STAGES = ("encoder", "decoder", "vae")
_PLACEMENT_KEYS = ParallelSettings.model_fields.keys() - {"dtype"}
# Prefixes of the config keys that no back end has a use for.
_UNUSED = (
    "adapters", "family", "trust_remote_code", "video_positions", "chat_template", "min_pixels", "max_pixels",
    "decoder.pipeline_parallel", "decoder.quant", "decoder.spec", "decoder.vllm",
)  # fmt: skip


def complete_settings(settings: ModelSettings, checkpoint: Checkpoint, backend: ImageBackend) -> ModelSettings:
    """Refuses keys that have no effect. Other stages default to the diffusion stage's pool, and sleep if it does."""
    if keys := [key for key in settings.changed if key.startswith(_UNUSED + backend.unused_keys)]:
        message = f"this image model has no use for {', '.join(keys)}"
        if "adapters" in keys and "diffusion.loras" not in backend.unused_keys:
            message += "; a LoRA goes under diffusion.loras"
        raise LoadError(message)
    if settings.engine == "vllm" or quantization_config(checkpoint.config):
        raise LoadError("only the native engine hands its KV cache to a diffusion stage, and it runs no quantisation")

    together = backend.runs_together(checkpoint, settings)
    unused_together = {f"{stage}.{key}" for stage in _OTHER_STAGES for key in _PLACEMENT_KEYS}
    keys = [key for key in settings.changed if key in unused_together]
    if together and keys:
        raise LoadError(f"all its stages run in the diffusion stage's replicas: set {', '.join(keys)} under diffusion")

    inherited = {"min_replicas": min(settings.diffusion.min_replicas, 1), "pool": settings.diffusion.pool}
    stages: dict[str, StageSettings] = {}
    for name in _OTHER_STAGES:
        stage = settings.stage(name)
        unset = inherited.keys() - stage.model_fields_set
        stages[name] = stage.model_copy(update={key: inherited[key] for key in unset})
    return settings.model_copy(update={"placement": "together" if together else "split", **stages})
