"""A configured model, pinned to one checkpoint. Every stage is built from this."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from triptych.models.adapters.source import Adapter
from triptych.models.registry import Registration
from triptych.runtime.checkpoints.config import is_quantized
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import ModelSettings
from triptych.types import ClipRef, Detail, MediaSource, PageRef


@dataclass(frozen=True)
class Model:
    name: str
    settings: ModelSettings
    checkpoint: Checkpoint
    registration: Registration = field(default_factory=Registration)
    adapters: dict[str, Adapter] = field(default_factory=dict)

    @classmethod
    def with_adapters(
        cls, name: str, settings: ModelSettings, checkpoint: Checkpoint, registration: Registration
    ) -> Self:
        """Reads the adapters that the settings name."""
        adapters = {name: Adapter.resolve(name, source, registration) for name, source in settings.adapters.items()}
        return cls(name, settings, checkpoint, registration, adapters)

    @property
    def has_encoder(self) -> bool:
        return bool(self.registration.encoder_prefixes)

    @property
    def needs_vllm(self) -> str:
        """What only vLLM can run here, if anything."""
        needs = self.settings.decoder.vllm_keys
        needs += [f"the decoder's part of adapter '{name}'" for name, a in self.adapters.items() if a.decoder_layers]
        if is_quantized(self.checkpoint):
            needs.append("a quantised checkpoint")
        return ", ".join(needs)

    @property
    def has_random_weights(self) -> bool:
        return self.settings.weights == "random"

    def download(self) -> Path:
        """A local folder with everything that the model's stages read."""
        return self.checkpoint.folder(weights=not self.has_random_weights)

    def decoder_adapter(self, adapter: str | None) -> str | None:
        return adapter if adapter and self.adapters[adapter].decoder_layers else None

    def media_source(self, data: bytes | PageRef | ClipRef, detail: Detail, adapter: str | None = None) -> MediaSource:
        """An adapter that leaves the encoder alone shares the base model's embeddings."""
        changes = (adapter, self.adapters[adapter].checkpoint.revision) if adapter else ()
        if not (adapter and self.adapters[adapter].encoder_layers):
            adapter, changes = None, ()
        settings = (
            self.name,
            self.checkpoint.revision,
            self.has_random_weights,
            self.settings.dtype_of("encoder"),
            detail,
        )
        # A document's repr has its digest, and neither its bytes nor its password.
        digest = hashlib.sha256(repr((settings, changes, None if isinstance(data, bytes) else data)).encode())
        digest.update(data if isinstance(data, bytes) else b"")
        return MediaSource(digest.hexdigest(), data, detail, adapter)
