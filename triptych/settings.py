"""A model's settings and the limits on input, as the config spells them."""

from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

MIB = 2**20
DType = Literal["auto", "float32", "bfloat16", "float16"]
StageName = Literal["encoder", "decoder"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Replicas(Settings):
    min_replicas: NonNegativeInt = 1
    max_replicas: PositiveInt | None = None

    @property
    def most(self) -> int:
        return self.max_replicas or max(self.min_replicas, 1)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_replicas > self.most:
            raise ValueError(f"min_replicas ({self.min_replicas}) is above max_replicas ({self.most})")
        return self


class StageSettings(Replicas):
    pool: str | None = None
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None
    gpu_memory: Annotated[float, Field(gt=0, le=1)] | None = None
    dtype: DType | None = None

    @model_validator(mode="after")
    def _within_share(self) -> Self:
        if self.gpu_memory and self.gpu_memory > (self.gpus or 0):
            raise ValueError("gpu_memory lowers the share that gpus sets, so set gpus to at least as much")
        return self


class DecoderSettings(StageSettings):
    max_running: PositiveInt = 64
    kv_cache_tokens: Annotated[int, Field(ge=32)] | None = None


class ModelSettings(Settings):
    source: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    weights: Literal["checkpoint", "random"] = "checkpoint"
    engine: Literal["auto", "native"] = "auto"
    placement: Literal["split", "together"] = "split"
    dtype: DType = "auto"
    encoder: StageSettings = StageSettings()
    decoder: DecoderSettings = DecoderSettings()

    def stage(self, name: StageName) -> StageSettings:
        return self.encoder if name == "encoder" else self.decoder

    def dtype_of(self, name: StageName) -> DType:
        return self.stage(name).dtype or self.dtype

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        moot = sorted(self.encoder.model_dump(exclude_defaults=True, exclude={"dtype"}))
        if self.placement == "together" and moot:
            raise ValueError(
                f"with placement 'together' the encoder runs in the decoder's replicas: set {', '.join(moot)} "
                "under decoder, not under encoder"
            )
        return self


class Limits(Settings):
    max_body_bytes: PositiveInt = 32 * MIB
    max_pixels: PositiveInt = 80_000_000
    max_images: PositiveInt = 64
    max_requests: PositiveInt = 128
    fetch_seconds: PositiveFloat = 10.0
    allowed_networks: tuple[IPv4Network | IPv6Network, ...] = ()
    allowed_folders: tuple[Path, ...] = ()
