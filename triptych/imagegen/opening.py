"""Opens an image model's stages, and its part of the media stage. It imports only that kind of model."""

from pathlib import Path
from typing import Any

from triptych.models.model import Model
from triptych.runtime.devices.device import Device, claim_rank
from triptych.runtime.devices.ranks import Ranks
from triptych.settings import Limits, StageName


def open_stages(
    model: Model, names: tuple[StageName, ...], gpu_memory: float, lock_folder: Path, ranks: Ranks
) -> tuple[dict[StageName, Any], dict[str, str]]:
    """And the facts of the last one's device."""
    devices: dict[StageName, Device] = {}

    def claim(name: StageName) -> Device:
        dtype = model.settings.dtype_of(name)
        # Stages that share a backbone must agree on what `auto` means.
        like = "diffusion" if name == "decoder" and "diffusion" in names else name
        devices[name] = ranks.make(claim_rank, ranks, like, dtype, gpu_memory, lock_folder)
        return devices[name]

    if model.has_decoder:
        from triptych.imagegen.hunyuan import stages as hunyuan

        stages = hunyuan.open_stages(model, names, claim, ranks)
    else:
        from triptych.imagegen.diffusers import stages as pipelines

        stages = pipelines.open_stages(model, names, claim)
    return stages, devices[names[-1]].runtime_info


def open_planner(model: Model, limits: Limits) -> Any:
    """One with `script` for a model with a decoder, and one with `fit` for a pipeline."""
    if model.has_decoder:
        from triptych.imagegen.hunyuan.prompt_builder import PromptBuilder

        return PromptBuilder(model)
    from triptych.imagegen.diffusers.preprocessor import ImagePreprocessor

    return ImagePreprocessor(model, limits)
