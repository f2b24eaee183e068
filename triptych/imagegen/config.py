"""An image model's settings, completed from its checkpoint."""

from triptych.errors import LoadError
from triptych.imagegen.diffusers.architectures import runs_in_stages
from triptych.models.registry import PIPELINE, Registration
from triptych.runtime.checkpoints.config import quantization_config
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import ModelSettings, ParallelSettings, StageName, StageSettings

_OTHER_STAGES: tuple[StageName, ...] = ("encoder", "decoder", "vae")
_PLACING = ParallelSettings.model_fields.keys() - {"dtype"}
# The keys, or their beginnings, that a kind of model has no use for.
_NEVER = ("adapters", "video_positions", "decoder.pipeline_parallel", "decoder.quant", "decoder.spec", "decoder.vllm")
_NOT_FOR_PIPELINES = ("weights", "engine", "decoder.", "diffusion.tensor_parallel")
_ONLY_FOR_PIPELINES = ("diffusion.variant", "diffusion.loras", "diffusion.cpu_offload", "vae.tiling")


def settle(settings: ModelSettings, checkpoint: Checkpoint, registration: Registration) -> ModelSettings:
    """Refuses keys that would have no effect. The other stages take the diffusion stage's pool, and sleep with it."""
    is_pipeline = registration == PIPELINE
    useless = _NEVER + (_NOT_FOR_PIPELINES if is_pipeline else _ONLY_FOR_PIPELINES)
    if keys := [key for key in settings.changed if key.startswith(useless)]:
        hint = "; a LoRA goes under diffusion.loras" * (is_pipeline and "adapters" in keys)
        raise LoadError(f"this image model has no use for {', '.join(keys)}{hint}")
    if settings.engine == "vllm" or quantization_config(checkpoint.config):
        raise LoadError("only the native engine hands its KV cache to a diffusion stage, and it runs no quantisation")

    if is_pipeline:
        together = settings.placement == "together" or not runs_in_stages(checkpoint, settings)
    else:
        together = settings.placement == "together" or "placement" not in settings.model_fields_set
    if together:
        _check_one_place(settings, is_pipeline)
    shared = {"min_replicas": min(settings.diffusion.min_replicas, 1), "pool": settings.diffusion.pool}
    stages: dict[str, StageSettings] = {
        name: stage.model_copy(update={key: shared[key] for key in shared.keys() - stage.model_fields_set})
        for name, stage in ((name, settings.stage(name)) for name in _OTHER_STAGES)
    }
    return settings.model_copy(update={"placement": "together" if together else "split", **stages})


def _check_one_place(settings: ModelSettings, is_pipeline: bool) -> None:
    moot = [f"{stage}.{key}" for stage in _OTHER_STAGES for key in _PLACING]
    if keys := [key for key in settings.changed if key in moot]:
        raise LoadError(f"all its stages run in the diffusion stage's replicas: set {', '.join(keys)} under diffusion")
    if not is_pipeline and settings.dtype_of("decoder") != settings.dtype_of("diffusion"):
        raise LoadError("its decoder and diffusion stages share their weights, so they need the same dtype")
