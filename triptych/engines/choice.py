"""Which engine runs a model's decoder."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path

from triptych.engines.native.engine import NativeEngine
from triptych.engines.native.sizing import MediaLayout
from triptych.engines.protocol import Engine
from triptych.engines.vllm.whole_family import NOT_INSTALLED, why_no_model
from triptych.errors import LoadError
from triptych.models.family import Family
from triptych.models.generic.support import GENERIC_IMAGES, GENERIC_TEXT
from triptych.models.model import Model
from triptych.models.registry import MROPE
from triptych.runtime.checkpoints.source import is_hub_outage
from triptych.runtime.devices.device import claim, loading_threads


def open_engine(family: Family, gpu_memory: float, lock_folder: Path, log: Callable[[str], None]) -> Engine:
    """Starts the engine that the config names, or that `auto` chooses. The arguments are those of `claim`.

    If vLLM should run the model and fails to start, that is an error. The native engine does not take its place.
    """
    model = family.model
    processor = family.processor
    reason = why_native(family, gpu_memory)
    if reason is None:
        with _starting_vllm(family):
            from triptych.engines.vllm.engine import VllmEngine

            engine = VllmEngine(processor, gpu_memory)
        log(f"'{model.name}' runs on vLLM")
        return engine

    assert family.native_decoder
    log(f"'{model.name}' runs on the native engine, because {reason}")
    device = claim("decoder", model.settings.dtype_of("decoder"), gpu_memory, lock_folder)
    settings = model.settings.decoder
    # torch.compile would compile again if the number of threads changed after the load.
    with nullcontext() if device.is_gpu else loading_threads():
        network = family.native_decoder.load(device)
        if not processor.dialect:
            # Only a page has a text layer to draft from. A network loads an MTP layer only if the settings ask for it.
            settings = settings.model_copy(update={"drafters": ("mtp",) if network.has_mtp_layer else ()})
        return NativeEngine(network, processor.vocabulary, device, settings, processor.context, media_layout(family))


def media_layout(family: Family) -> MediaLayout:
    model = family.model
    on_device = model.has_encoder and model.settings.placement == "together"
    # A parser's pages take the encoder's own call, and their embeddings come from the host.
    on_device = on_device and not family.processor.dialect
    return MediaLayout(family.processor.embedding_width, on_device)


def why_native(family: Family, gpu_memory: float) -> str | None:
    """The reason to use the native engine, or None to use vLLM. It raises a `LoadError` if neither can be used.

    `auto` chooses vLLM where it can run the model, except where `native` has been measured to be faster.
    """
    model = family.model
    if model.settings.engine == "native":
        return "the config says so"
    if family.processor.dialect and _may_use_native(model):
        return "it is a parser"
    if gpu_memory and model.family_spec.native_decoder == MROPE.native_decoder and _may_use_native(model):
        return "it is faster there on a GPU"
    if model.family_spec.encoder == GENERIC_IMAGES.encoder:
        return "the generic family runs a model with images only there"
    reason = _why_not_vllm(family, gpu_memory)
    if reason and model.settings.engine == "vllm":
        raise LoadError(reason)
    if reason and model.needs_vllm:
        raise LoadError(f"only vLLM can run {model.needs_vllm}, but {reason}")
    if reason and not model.family_spec.native_decoder:
        raise LoadError(f"only vLLM can run the architectures {model.checkpoint.config['architectures']}, but {reason}")
    return reason


def _may_use_native(model: Model) -> bool:
    return model.settings.engine == "auto" and model.family_spec.native_decoder is not None and not model.needs_vllm


def _why_not_vllm(family: Family, gpu_memory: float) -> str | None:
    if not find_spec("vllm"):
        return NOT_INSTALLED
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
    is_generic = family.model.family_spec == GENERIC_TEXT
    return why_no_model(family.model.checkpoint.config, trust_remote_code=False) if is_generic else None


@contextmanager
def _starting_vllm(family: Family) -> Iterator[None]:
    """Where `auto` chose vLLM, this adds to its errors how to do without it."""
    try:
        yield
    except Exception as error:
        if not _may_use_native(family.model) or is_hub_outage(error):
            raise
        message = f"vLLM failed to start ({type(error).__name__}: {error}). To run without it, set engine: native"
        # A `LoadError` is final, and any other error is retried, so the new error keeps that difference.
        error_class = LoadError if isinstance(error, LoadError) else RuntimeError
        raise error_class(message) from error
