"""A model's settings and the limits on input, as the config spells them."""

from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

MIB = 2**20
DType = Literal["auto", "float32", "bfloat16", "float16"]
StageName = Literal["encoder", "decoder"]
ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100)]

# vLLM's arguments that the graph depends on, and the key to set instead, if there is one.
_VLLM_RESERVED = {
    "model": "source",
    "revision": "revision",
    "dtype": "dtype",
    "max_num_seqs": "max_running",
    "tensor_parallel_size": "tensor_parallel",
    "pipeline_parallel_size": "pipeline_parallel",
    "data_parallel_size": "min_replicas",
    "distributed_executor_backend": "span_nodes",
    "gpu_memory_utilization": "gpu_memory",
    "quantization": "quantization",
    "speculative_config": "speculative",
    "enable_lora": "adapters",
    **dict.fromkeys(("enable_prompt_embeds", "generation_config", "language_model_only", "logprobs_mode"), ""),
    **dict.fromkeys(("reasoning_parser", "structured_outputs_config", "tokenizer", "trust_remote_code"), ""),
}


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

    @property
    def fixed_gpus(self) -> float | None:
        """The GPUs that a replica needs, unless that is left to its pool."""
        return self.gpus

    @model_validator(mode="after")
    def _within_share(self) -> Self:
        if self.gpu_memory and self.gpu_memory > (self.fixed_gpus or 0):
            raise ValueError("gpu_memory lowers the share that gpus sets, so set gpus to at least as much")
        return self


class DecoderSettings(StageSettings):
    gpus: Annotated[float, Field(ge=0)] | None = None
    max_running: PositiveInt = 64
    kv_cache_tokens: Annotated[int, Field(ge=32)] | None = None
    drafters: tuple[Literal["text", "mtp"], ...] = ("text", "mtp")
    tensor_parallel: PositiveInt = 1
    pipeline_parallel: PositiveInt = 1
    span_nodes: bool = False
    quantization: str | None = None
    speculative: dict[str, Any] | None = None
    vllm: dict[str, Any] = {}

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def fixed_gpus(self) -> float | None:
        return self.ranks if self.gpus is None and self.ranks > 1 else self.gpus

    @property
    def vllm_keys(self) -> list[str]:
        """The keys in use that only vLLM can honour."""
        keys = {"tensor_parallel", "pipeline_parallel", "quantization", "speculative", "vllm"}
        return [f"decoder.{key}" for key in self.model_dump(include=keys, exclude_defaults=True)]

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.gpus and max(self.gpus, 1) != self.ranks:
            raise ValueError(
                f"gpus is {self.gpus:g}, but tensor_parallel x pipeline_parallel is {self.ranks}, "
                "and each of those ranks takes one GPU"
            )
        if self.span_nodes and self.ranks == 1:
            raise ValueError("span_nodes needs tensor_parallel or pipeline_parallel above 1")
        for key in sorted(self.vllm.keys() & _VLLM_RESERVED.keys()):
            instead = f"; set {_VLLM_RESERVED[key]} instead" if _VLLM_RESERVED[key] else ""
            raise ValueError(f"vllm.{key} is set by Triptych{instead}")
        return self


class Source(Settings):
    source: Annotated[str, Field(min_length=1)]
    revision: str | None = None


class ModelSettings(Source):
    weights: Literal["checkpoint", "random"] = "checkpoint"
    engine: Literal["auto", "vllm", "native"] = "auto"
    placement: Literal["split", "together"] = "split"
    dtype: DType = "auto"
    video_positions: Literal["default", "vllm"] = "default"
    encoder: StageSettings = StageSettings()
    decoder: DecoderSettings = DecoderSettings()
    adapters: dict[
        ModelName, Annotated[Source, BeforeValidator(lambda v: {"source": v} if isinstance(v, str) else v)]
    ] = {}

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
        if self.decoder.span_nodes and (self.placement == "together" or self.adapters):
            raise ValueError("span_nodes does not go with placement 'together', or with adapters")
        return self

    @model_validator(mode="after")
    def _engine_can(self) -> Self:
        if self.engine == "native" and self.decoder.vllm_keys:
            raise ValueError(f"the native engine cannot honour {', '.join(self.decoder.vllm_keys)}; set engine: vllm")
        return self


class Limits(Settings):
    max_body_bytes: PositiveInt = 32 * MIB
    max_pixels: PositiveInt = 80_000_000
    max_images: PositiveInt = 64
    max_pages: PositiveInt = 2000
    max_video_seconds: PositiveFloat = 3600.0
    max_video_frames: PositiveInt = 768
    max_audio_seconds: PositiveFloat = 300.0
    decode_seconds: PositiveFloat = 300.0
    render_seconds: PositiveFloat = 30.0
    max_file_bytes: PositiveInt = 512 * MIB
    max_stored_bytes: PositiveInt = 10_240 * MIB
    max_requests: PositiveInt = 128
    fetch_seconds: PositiveFloat = 10.0
    allowed_networks: tuple[IPv4Network | IPv6Network, ...] = ()
    allowed_folders: tuple[Path, ...] = ()
