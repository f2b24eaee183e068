"""A configured model, pinned to one checkpoint. Every stage is built from this."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from triptych.models.adapters.source import Adapter
from triptych.models.registry import FamilySpec
from triptych.runtime.checkpoints.config import is_quantized
from triptych.runtime.checkpoints.fp8_format import fp8_format
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import ModelSettings
from triptych.types import ClipRef, MediaSource, PageRef, Sizing


@dataclass(frozen=True)
class Model:
    name: str
    settings: ModelSettings
    checkpoint: Checkpoint
    family_spec: FamilySpec = field(default_factory=FamilySpec)
    adapters: dict[str, Adapter] = field(default_factory=dict)

    @classmethod
    def with_adapters(cls, name: str, settings: ModelSettings, checkpoint: Checkpoint, family_spec: FamilySpec) -> Self:
        """Reads the adapters that the settings name."""
        adapters = {key: Adapter.resolve(key, source, family_spec) for key, source in settings.adapters.items()}
        return cls(name, settings, checkpoint, family_spec, adapters)

    @property
    def has_encoder(self) -> bool:
        return self.family_spec.encoder is not None

    @property
    def needs_vllm(self) -> str:
        """The settings and weights that only vLLM can run, in words for an error message. It is empty if none do."""
        needs = self.settings.vllm_keys
        for name, adapter in self.adapters.items():
            if adapter.decoder_layers:
                needs.append(f"the decoder's part of adapter '{name}'")
        if is_quantized(self.checkpoint):
            if not fp8_format(self.checkpoint):
                needs.append("a quantised checkpoint in another format than FP8")
            elif not self.family_spec.reads_fp8:
                needs.append("a quantised checkpoint (FP8) of a model without a tuned family")
        return ", ".join(needs)

    @property
    def has_random_weights(self) -> bool:
        return self.settings.weights == "random"

    def download(self) -> Path:
        """A local folder with everything that the model's stages read."""
        return self.checkpoint.folder(weights=not self.has_random_weights)

    def decoder_adapter(self, adapter: str | None) -> str | None:
        """The adapter's name if it changes the decoder, and otherwise None."""
        return adapter if adapter and self.adapters[adapter].decoder_layers else None

    def media_source(self, data: bytes | PageRef | ClipRef, detail: Sizing, adapter: str | None = None) -> MediaSource:
        """Gives an image, a page or a clip its cache key, which covers everything that its embeddings depend on."""
        adapter_version: tuple[object, ...] = ()
        if adapter and self.adapters[adapter].encoder_layers:
            adapter_version = (adapter, self.adapters[adapter].checkpoint.revision)
        else:
            # An adapter that leaves the encoder alone shares the base model's embeddings.
            adapter = None
        dtype = (self.settings.dtype_of("encoder"), self.settings.encoder.quantization)
        pixels = (self.settings.min_pixels, self.settings.max_pixels, self.settings.jpeg_decoding)
        settings = (self.name, self.checkpoint.revision, self.has_random_weights, dtype, detail, pixels)
        # A document's repr has its digest, and neither its bytes nor its password.
        reference = None if isinstance(data, bytes) else data
        digest = hashlib.sha256(repr((settings, adapter_version, reference)).encode())
        if isinstance(data, bytes):
            digest.update(data)
        return MediaSource(digest.hexdigest(), data, detail, adapter)
