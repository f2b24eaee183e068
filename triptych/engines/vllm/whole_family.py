"""Whether vLLM can run a checkpoint whole, with its own encoder. This module imports vLLM only to find that out."""

import os
import re
from importlib.util import find_spec
from typing import Any

from triptych.errors import LoadError
from triptych.models.registry import FamilySpec
from triptych.runtime.checkpoints.source import Checkpoint, read_json
from triptych.settings import ModelSettings

WHOLE_TEXT = FamilySpec(processor="triptych.engines.vllm.whole_processor:WholeProcessor")
WHOLE_VISION = FamilySpec(processor="triptych.engines.vllm.whole_processor:WholeVisionProcessor", modalities=("image",))

NOT_INSTALLED = "vLLM is not installed; install Triptych with its [vllm] extra"
NEEDS_TRUST = "it needs code from the checkpoint, which runs only if the model's config sets trust_remote_code: true"
_VISION_KEY = re.compile(r"vision|visual|image|img_|^vit_")


def whole_family(settings: ModelSettings, checkpoint: Checkpoint) -> FamilySpec:
    config = checkpoint.config
    if settings.engine == "native":
        raise LoadError("it needs vLLM, but the config sets engine: native")
    if not find_spec("vllm"):
        may_need_trust = config.get("auto_map") and not settings.trust_remote_code
        advice = ". The checkpoint's own code would run only with trust_remote_code: true" if may_need_trust else ""
        raise LoadError(NOT_INSTALLED + advice)
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if reason := why_no_model(config, settings.trust_remote_code):
        raise LoadError(reason)
    if read_vllm_config(checkpoint, settings.trust_remote_code).is_encoder_decoder:
        raise LoadError("it is an encoder-decoder model, which takes no chat prompt")
    return WHOLE_VISION if _takes_images(checkpoint) else WHOLE_TEXT


def read_vllm_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """vLLM has config classes for many architectures that transformers lacks, so those need no code from outside."""
    from huggingface_hub.errors import StrictDataclassError

    from triptych.engines.vllm.internals import get_config

    folder = checkpoint.folder()
    try:
        return get_config(str(folder), trust_remote_code, config_format="hf")
    except (ImportError, KeyError, OSError, RuntimeError, StrictDataclassError, ValueError) as error:
        raise refusal("vLLM cannot read config.json", error) from error


def refusal(what_failed: str, error: Exception) -> LoadError:
    return LoadError(NEEDS_TRUST if needs_trust(error) else f"{what_failed}: {error}")


def needs_trust(error: BaseException) -> bool:
    """vLLM and transformers refuse remote code by naming their own argument, where the user needs our key."""
    return "trust_remote_code=True" in str(error)


def why_no_model(config: dict[str, Any], trust_remote_code: bool) -> str | None:
    """Without a model of its own, vLLM runs transformers' or the checkpoint's, if that has the attention interface."""
    import transformers

    from triptych.engines.vllm.internals import GENERATIVE_ARCHITECTURES

    architectures = [str(name) for name in config.get("architectures") or ()]
    if GENERATIVE_ARCHITECTURES.intersection(architectures):
        return None
    for name in architectures:
        if model_class := getattr(transformers, name, None):
            if not model_class.can_generate():
                return f"{name} generates no text"
            if model_class.is_backend_compatible():
                return None
    if not any(key.startswith("AutoModel") for key in config.get("auto_map") or ()):
        return "this release of vLLM has no model for it"
    return None if trust_remote_code else NEEDS_TRUST


def _takes_images(checkpoint: Checkpoint) -> bool:
    """Vendors name their vision encoder's keys in many ways, and a few have them only in the preprocessor's file."""
    config = checkpoint.config.get("thinker_config") or checkpoint.config
    preprocessor = checkpoint.folder() / "preprocessor_config.json"
    keys = [key for key, value in config.items() if value]
    if preprocessor.exists():
        keys += read_json(preprocessor)
    return any(_VISION_KEY.search(key) for key in keys)
