"""An image model's settings, completed from its checkpoint."""

from triptych.errors import LoadError
from triptych.imagegen.backend import ImageBackend
from triptych.runtime.checkpoints.config import quantization_config
from triptych.runtime.checkpoints.fp8_format import fp8_format
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import ModelSettings, ParallelSettings, StageSettings

_OTHER_STAGES = ("encoder", "decoder", "vae")
_PLACEMENT_KEYS = ParallelSettings.model_fields.keys() - {"dtype"}
# Prefixes of the config keys that no back end has a use for.
_UNUSED = (
    "adapters", "family", "trust_remote_code", "video_positions", "chat_template", "min_pixels", "max_pixels",
    "jpeg_decoding", "encoder.quant", "decoder.pipeline_parallel", "decoder.quant", "decoder.spec", "decoder.vllm",
)  # fmt: skip


def complete_settings(settings: ModelSettings, checkpoint: Checkpoint, backend: ImageBackend) -> ModelSettings:
    """Refuses keys that have no effect. Other stages default to the diffusion stage's pool, and sleep if it does."""
    if keys := [key for key in settings.changed if key.startswith(_UNUSED + backend.unused_keys)]:
        message = f"this image model has no use for {', '.join(keys)}"
        if "adapters" in keys and "diffusion.loras" not in backend.unused_keys:
            message += "; a LoRA goes under diffusion.loras"
        raise LoadError(message)
    if settings.engine == "vllm":
        raise LoadError("only the native engine hands its KV cache to a diffusion stage")
    if quantization_config(checkpoint.config) and not fp8_format(checkpoint):
        raise LoadError("FP8 is the only quantisation of an image model that is read")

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


def in_one_replica(settings: ModelSettings) -> ModelSettings:
    """For a job, whose actor holds all the stages and starts at once. It does not rewrite prompts."""
    update: dict[str, object] = {"placement": "together", "rewrite": None}
    for name in _OTHER_STAGES:
        stage = settings.stage(name)
        update[name] = type(stage).model_validate(stage.model_dump(exclude_unset=True, exclude=_PLACEMENT_KEYS))
    min_replicas = max(settings.diffusion.min_replicas, 1)
    update["diffusion"] = settings.diffusion.model_copy(update={"min_replicas": min_replicas})
    return settings.model_copy(update=update)
