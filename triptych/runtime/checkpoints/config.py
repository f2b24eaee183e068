"""What a checkpoint's config files say: their required keys, and whether the weights are quantised."""

from pathlib import Path
from typing import Any, NoReturn

from triptych.errors import LoadError
from triptych.runtime.checkpoints.source import Checkpoint, read_json

# These are the keys of transformers, of early compressed-tensors releases, and of MLX.
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
# ModelOpt, AutoGPTQ and AutoAWQ have written these files beside a config.json that says nothing of quantisation.
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


class ConfigDict(dict[str, Any]):
    """A JSON object in which a missing key, at any depth, raises a `LoadError` that names the file and the key."""

    def __init__(self, values: dict[str, Any], file: str = "config.json", prefix: str = "") -> None:
        self._file = file
        self._prefix = prefix
        super().__init__({key: self._wrap(value, f"{prefix}{key}") for key, value in values.items()})

    def __missing__(self, key: str) -> NoReturn:
        raise LoadError(f"{self._file} lacks the key '{self._prefix}{key}'")

    def require(self, *keys: str) -> None:
        """Fails the load now for keys that are first read later, such as in a request."""
        for key in keys:
            _ = self[key]

    def _wrap(self, value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return ConfigDict(value, self._file, f"{path}.")
        if isinstance(value, list):
            return [self._wrap(item, f"{path}[{index}]") for index, item in enumerate(value)]
        return value


def read_config_file(path: Path) -> ConfigDict:
    return ConfigDict(read_json(path), str(path))


def quantization_config(config: dict[str, Any]) -> dict[str, Any] | None:
    """The quantisation settings in a config.json, at its top level or in its decoder's section."""
    for section in (config, config.get("text_config") or {}):
        for key in _QUANTIZATION_KEYS:
            if section.get(key):
                settings: dict[str, Any] = section[key]
                return settings
    return None


def is_quantized(checkpoint: Checkpoint) -> bool:
    """Unless config.json settles it, this downloads the checkpoint's small files."""
    if quantization_config(checkpoint.config):
        return True
    folder = checkpoint.folder()
    return any((folder / name).exists() for name in _QUANTIZATION_FILES)
