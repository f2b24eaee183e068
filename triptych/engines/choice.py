"""Which engine runs a model's decoder."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from triptych.devices.device import claim, loading_threads
from triptych.engines.native.engine import NativeEngine
from triptych.engines.protocol import Engine
from triptych.errors import LoadError
from triptych.families.base import Family


def open_engine(family: Family, gpu_memory: float, lock_folder: Path, log: Callable[[str], None]) -> Engine:
    """`auto` is vLLM where that is installed and can run the model, except for parsers, which `native` drafts for.

    The arguments are those of `claim`.
    """
    model, settings = family.model, family.model.settings
    reason = "the config says so"
    if settings.engine == "auto" and family.dialect and not model.needs_vllm:
        reason = "it is a parser"
    elif settings.engine != "native":
        try:
            engine = _open_vllm(family, gpu_memory)
            log(f"'{model.name}' runs on vLLM")
            return engine
        except Exception as error:
            if settings.engine == "auto" and model.needs_vllm and isinstance(error, LoadError):
                raise LoadError(f"only vLLM can run {model.needs_vllm}, but {error}") from error
            if settings.engine == "vllm" or model.needs_vllm:
                raise
            reason = str(error)
    log(f"'{model.name}' runs on the native engine, because {reason}")
    device = claim("decoder", settings.dtype_of("decoder"), gpu_memory, lock_folder)
    # Only pages have anything to draft from.
    decoder = settings.decoder if family.dialect else settings.decoder.model_copy(update={"drafters": ()})
    with loading_threads():
        return NativeEngine(family.load_decoder(device), family.vocabulary, device, decoder, family.context)


def _open_vllm(family: Family, gpu_memory: float) -> Engine:
    if not find_spec("vllm"):
        raise LoadError("vLLM is not installed; install Triptych with its [vllm] extra")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    from triptych.engines.vllm.engine import VllmEngine

    return VllmEngine(family, gpu_memory)
