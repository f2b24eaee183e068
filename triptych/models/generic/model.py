"""Finds a checkpoint's class in transformers, and loads the part of it that one stage runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig

from triptych.errors import LoadError
from triptych.models.model import Model
from triptych.models.processor import reading_config
from triptych.runtime.checkpoints import weights
from triptych.runtime.checkpoints.allocate import allocate
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.memory import check_memory

_GENERATIVE_ENDINGS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def read_config(folder: Path) -> PreTrainedConfig:
    """LightOnOCR-2, for one, has another model's `model_type`, so the architecture decides the config's class."""
    with reading_config():
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config_class = model_class(config).config_class
        return config if isinstance(config, config_class) else config_class.from_pretrained(folder)


def model_class(config: PreTrainedConfig) -> Any:
    name = (config.architectures or [""])[0]
    found: Any = getattr(transformers, name, None)
    has_own_code = bool(getattr(config, "auto_map", None))
    if found is None and name.endswith(_GENERATIVE_ENDINGS) and not has_own_code:
        # transformers has renamed some classes since their checkpoints were published.
        mappings = (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
        found = next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)
    if found is None:
        raise LoadError(f"transformers has no architecture '{name}'")
    if not found.can_generate():
        raise LoadError(f"{name} does not generate text")
    return found


def build_without_weights(config: PreTrainedConfig) -> Any:
    """The whole model on the meta device, where it takes no memory. Experts run there only in bfloat16."""
    with torch.device("meta"):
        return model_class(config)._from_config(deepcopy(config), dtype=torch.bfloat16).eval()


def media_encoders(model: Any, *modalities: str) -> list[nn.Module]:
    encoders = (model.get_encoder(modality) for modality in modalities)
    return [encoder for encoder in encoders if encoder not in (None, model, model.base_model)]


def load_part(
    model: Model, config: PreTrainedConfig, device: Device, unused: Callable[[Any], Iterable[nn.Module]]
) -> Any:
    """Loads the model, but not the parameters of the layers that `unused` picks from it.

    transformers reads the files, because it knows how each of its classes renames and merges stored tensors.
    """
    whole_class = model_class(config)

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        whole_class.__init__(self, *args, **kwargs)
        _drop_parameters(unused(self))

    # transformers looks a class's conversions and abilities up by its name and its module.
    part_class: Any = type(
        whole_class.__name__, (whole_class,), {"__init__": init, "__module__": whole_class.__module__}
    )
    return load_whole(part_class, model, config, device)


def load_whole(
    network_class: Any, model: Model, config: PreTrainedConfig, device: Device, optional: tuple[str, ...] = ()
) -> Any:
    """Loads a class of transformers. The checkpoint may lack the tensors whose names begin with one of `optional`."""
    if model.has_random_weights:
        network = allocate(lambda: network_class._from_config(deepcopy(config), dtype=device.dtype), device)
        network.tie_weights()
        weights.seed({name: parameter.data for name, parameter in network.named_parameters()})
        return network
    if not device.is_gpu:
        with torch.device("meta"):
            check_memory(network_class._from_config(deepcopy(config)).num_parameters() * device.dtype.itemsize)
    folder = model.download()
    try:
        with _without_load_report():
            network, report = network_class.from_pretrained(
                folder,
                config=deepcopy(config),
                dtype=device.dtype,
                device_map=device.torch,
                use_safetensors=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except (OSError, SafetensorError) as error:
        raise LoadError(f"cannot read the weights in {folder}: {error}") from error
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(optional)):
        raise LoadError(f"the checkpoint lacks {len(missing)} tensors, such as {', '.join(missing[:5])}")
    for name, stored_shape, shape in report["mismatched_keys"]:
        raise LoadError(f"tensor {name} is {list(stored_shape)}, but config.json implies {list(shape)}")
    return network.requires_grad_(False)


def _drop_parameters(layers: Iterable[nn.Module]) -> None:
    """Each parameter becomes a plain attribute on the meta device. It keeps its shape, and is not loaded or moved."""
    for layer in layers:
        for name, parameter in list(layer.named_parameters(recurse=False)):
            delattr(layer, name)
            setattr(layer, name, torch.empty_like(parameter, device="meta"))


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would log each of the other stage's tensors as unexpected."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


class Intercepted(Exception):
    """Ends a forward pass at some module, and carries that module's arguments out of it."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(*args)
        self.kwargs = kwargs


def stop_before(module: nn.Module) -> None:
    def stop(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise Intercepted(args, kwargs)

    module.register_forward_pre_hook(stop, with_kwargs=True)


def run_until_stopped(model: nn.Module, inputs: dict[str, Any]) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """Returns the arguments of the module that `stop_before` was given."""
    try:
        model(**inputs, use_cache=False)
    except Intercepted as intercepted:
        return intercepted.args, intercepted.kwargs
    raise LoadError("its forward pass does not call the decoder and the output layer that it declares")
