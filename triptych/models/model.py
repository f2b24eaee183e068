"""A configured model, pinned to one checkpoint. Every stage is built from this."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from triptych.errors import HubUnavailable, LoadError
from triptych.imagegen.config import settle
from triptych.imagegen.diffusers.architectures import runs_in_stages
from triptych.models.adapters.source import Adapter
from triptych.models.registry import PIPELINE, Registration, lookup
from triptych.runtime.checkpoints.config import is_quantized
from triptych.runtime.checkpoints.source import Checkpoint, resolve
from triptych.settings import ModelSettings, StageName
from triptych.types import ClipRef, Detail, MediaSource, PageRef


@dataclass(frozen=True)
class Model:
    name: str
    settings: ModelSettings
    checkpoint: Checkpoint
    registration: Registration
    adapters: dict[str, Adapter]

    @classmethod
    def resolve(cls, name: str, settings: ModelSettings) -> "Model":
        """Reads config.json or model_index.json, and the adapters. It downloads no weights of the model."""
        checkpoint, registration = _identify(settings)
        if registration.draws:
            settings = settle(settings, checkpoint, registration)
        elif keys := [key for key in settings.changed if key.startswith(("diffusion.", "vae.", "rewrite"))]:
            raise LoadError(f"it makes no images, so it has no use for {', '.join(keys)}")
        adapters = {name: Adapter.resolve(name, source, registration) for name, source in settings.adapters.items()}
        model = cls(name, settings, checkpoint, registration, adapters)
        if settings.engine == "native" and model.needs_vllm:
            raise LoadError(f"the native engine cannot run {model.needs_vllm}; set engine: vllm")
        return model

    @property
    def has_encoder(self) -> bool:
        return bool(self.registration.encoder_prefixes)

    @property
    def has_decoder(self) -> bool:
        return self.registration != PIPELINE

    @property
    def draws(self) -> bool:
        return self.registration.draws

    @property
    def stage_groups(self) -> list[tuple[StageName, ...]]:
        """The stages of each of its deployments. One is named after its last stage, and placed by that's settings."""
        if not (self.has_decoder or runs_in_stages(self.checkpoint, self.settings)):
            return [("diffusion",)]
        has: dict[StageName, bool] = {"encoder": self.has_encoder or self.draws, "decoder": self.has_decoder}
        has |= {"vae": self.draws, "diffusion": self.draws}
        stages = tuple(stage for stage, present in has.items() if present)
        return [stages] if self.settings.placement == "together" else [(stage,) for stage in stages]

    @property
    def needs_vllm(self) -> str:
        """What only vLLM can run here, if anything."""
        if self.draws:
            return ""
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
        if not self.has_decoder:
            from triptych.imagegen.diffusers.loading import download

            return download(self)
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


def _identify(settings: ModelSettings) -> tuple[Checkpoint, Registration]:
    """Some diffusers pipelines also have a config.json, which names no architecture."""
    try:
        # An image model that sleeps until it is asked for must not hold up the others' start.
        checkpoint = resolve(settings.source, settings.revision, patient=settings.diffusion.min_replicas > 0)
        return checkpoint, lookup(checkpoint.config)
    except LoadError as error:
        if Path(settings.source, "model_index.json").expanduser().exists():
            return resolve(settings.source, None, "model_index.json"), PIPELINE
        try:
            return resolve(settings.source, settings.revision, "model_index.json", patient=False), PIPELINE
        except HubUnavailable:
            raise
        except LoadError:
            raise error from error.__cause__
