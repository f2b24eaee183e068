"""A configured model, pinned to one checkpoint. Every stage is built from this."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from triptych.checkpoints.source import Checkpoint, resolve
from triptych.errors import LoadError
from triptych.families import Registration, lookup
from triptych.settings import ModelSettings
from triptych.types import Detail


@dataclass(frozen=True)
class Model:
    name: str
    settings: ModelSettings
    checkpoint: Checkpoint
    registration: Registration

    @classmethod
    def resolve(cls, name: str, settings: ModelSettings) -> "Model":
        """Reads config.json and nothing else."""
        checkpoint = resolve(settings.source, settings.revision)
        if "quantization_config" in checkpoint.config:
            raise LoadError("the checkpoint is quantised, which the native engine cannot run")
        return cls(name, settings, checkpoint, lookup(checkpoint.config))

    @property
    def has_encoder(self) -> bool:
        return self.registration.has_encoder

    @property
    def seeded(self) -> bool:
        return self.settings.weights == "random"

    def download(self) -> Path:
        """A local folder with everything that the model's stages read."""
        return self.checkpoint.folder(weights=not self.seeded)

    def media_key(self, data: bytes, detail: Detail) -> str:
        settings = (self.name, self.checkpoint.revision, self.seeded, self.settings.dtype_of("encoder"), detail)
        digest = hashlib.sha256(repr(settings).encode())
        digest.update(data)
        return digest.hexdigest()
