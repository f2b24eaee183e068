"""A configured model, pinned to one checkpoint. Every stage is built from this."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from triptych.adapters.source import Adapter
from triptych.checkpoints.source import Checkpoint, resolve
from triptych.errors import LoadError
from triptych.families import Registration, lookup
from triptych.settings import ModelSettings
from triptych.types import Blob, ClipOf, Detail, PageOf


@dataclass(frozen=True)
class Model:
    name: str
    settings: ModelSettings
    checkpoint: Checkpoint
    registration: Registration
    adapters: dict[str, Adapter]

    @classmethod
    def resolve(cls, name: str, settings: ModelSettings) -> "Model":
        """Reads config.json and the adapters, and nothing else."""
        checkpoint = resolve(settings.source, settings.revision)
        registration = lookup(checkpoint.config)
        adapters = {name: Adapter.resolve(name, source, registration) for name, source in settings.adapters.items()}
        model = cls(name, settings, checkpoint, registration, adapters)
        if settings.engine == "native" and model.needs_vllm:
            raise LoadError(f"the native engine cannot run {model.needs_vllm}; set engine: vllm")
        return model

    @property
    def has_encoder(self) -> bool:
        return bool(self.registration.encoder_prefixes)

    @property
    def needs_vllm(self) -> str:
        """What only vLLM can run here, if anything."""
        needs = self.settings.decoder.vllm_keys
        needs += [f"the decoder's part of adapter '{name}'" for name, a in self.adapters.items() if a.decoder_layers]
        if "quantization_config" in self.checkpoint.config:
            needs.append("a quantised checkpoint")
        return ", ".join(needs)

    @property
    def seeded(self) -> bool:
        return self.settings.weights == "random"

    def download(self) -> Path:
        """A local folder with everything that the model's stages read."""
        return self.checkpoint.folder(weights=not self.seeded)

    def decoder_adapter(self, adapter: str | None) -> str | None:
        return adapter if adapter and self.adapters[adapter].decoder_layers else None

    def blob(self, data: bytes | PageOf | ClipOf, detail: Detail, adapter: str | None = None) -> Blob:
        """An adapter that leaves the encoder alone shares the base model's embeddings."""
        changes = (adapter, self.adapters[adapter].checkpoint.revision) if adapter else ()
        if not (adapter and self.adapters[adapter].encoder_layers):
            adapter, changes = None, ()
        settings = (self.name, self.checkpoint.revision, self.seeded, self.settings.dtype_of("encoder"), detail)
        # A document's repr has its digest, and neither its bytes nor its password.
        digest = hashlib.sha256(repr((settings, changes, None if isinstance(data, bytes) else data)).encode())
        digest.update(data if isinstance(data, bytes) else b"")
        return Blob(digest.hexdigest(), data, detail, adapter)
