"""Which engine runs a model's decoder."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from triptych.engines.native.engine import NativeEngine
from triptych.engines.protocol import Engine
from triptych.errors import LoadError
from triptych.models.family import Family
from triptych.models.registry import no_native_decoder
from triptych.runtime.checkpoints.source import is_hub_outage
from triptych.runtime.devices.device import claim, loading_threads


def open_engine(family: Family, gpu_memory: float, lock_folder: Path, log: Callable[[str], None]) -> Engine:
    """`auto` is vLLM, except for parsers, which `native` drafts for, and where vLLM is known not to run the model.

    A vLLM that should run the model and fails to start is an error. The arguments are those of `claim`.
    """
    model, settings = family.model, family.model.settings
    reason: str | None
    if settings.engine == "native":
        reason = "the config says so"
    elif settings.engine == "auto" and family.processor.dialect and not model.needs_vllm:
        reason = "it is a parser"
    else:
        reason = _why_not_vllm(family, gpu_memory)
        if reason and settings.engine == "vllm":
            raise LoadError(reason)
        if reason and model.needs_vllm:
            raise LoadError(f"only vLLM can run {model.needs_vllm}, but {reason}")
    if not reason:
        engine = _open_vllm(family, gpu_memory)
        log(f"'{model.name}' runs on vLLM")
        return engine
    if not family.native_decoder:
        raise no_native_decoder(model.checkpoint.config, reason)
    log(f"'{model.name}' runs on the native engine, because {reason}")
    device = claim("decoder", settings.dtype_of("decoder"), gpu_memory, lock_folder)
    # Only pages have anything to draft from.
    decoder = settings.decoder if family.processor.dialect else settings.decoder.model_copy(update={"drafters": ()})
    with loading_threads():
        return NativeEngine(
            family.native_decoder.load(device), family.processor.vocabulary, device, decoder, family.processor.context
        )


def _why_not_vllm(family: Family, gpu_memory: float) -> str | None:
    if not find_spec("vllm"):
        return "vLLM is not installed; install Triptych with its [vllm] extra"
    try:
        _ = family.processor.vllm_config
    except LoadError as error:
        return str(error)
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    with _starting_vllm(family):
        from vllm.platforms import current_platform

    device = "cuda" if gpu_memory else "cpu"
    if current_platform.device_type != device:
        return f"this build of vLLM does not run on the decoder's device, {device}"
    return None


def _open_vllm(family: Family, gpu_memory: float) -> Engine:
    with _starting_vllm(family):
        from triptych.engines.vllm.engine import VllmEngine

        return VllmEngine(family.processor, gpu_memory)


@contextmanager
def _starting_vllm(family: Family) -> Iterator[None]:
    """Where `auto` chose vLLM, its errors say how to do without it. They stay final or transient, as they were."""
    try:
        yield
    except Exception as error:
        model = family.model
        could_be_native = model.family_spec.native_decoder and model.settings.engine == "auto" and not model.needs_vllm
        if not could_be_native or is_hub_outage(error):
            raise
        message = f"vLLM failed to start ({type(error).__name__}: {error}). To run without it, set engine: native"
        raise (LoadError if isinstance(error, LoadError) else RuntimeError)(message) from error
