"""A model's settings and the limits on input, as the config spells them."""

import re
from difflib import get_close_matches
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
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
ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/-]*$", max_length=100)]
DialectName = Literal[
    "mineru", "paddleocr-vl", "glm-ocr", "lightonocr-2", "lightonocr-3", "deepseek-ocr", "olmocr", "chandra",
    "dots-ocr", "markdown",
]  # fmt: skip
Steps = Annotated[int, Field(ge=1, le=1000)]
Guidance = Annotated[float, Field(ge=0, le=100)]
_JINJA_TAG = re.compile(r"\{[{%]")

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
    "trust_remote_code": "the model's trust_remote_code",
    **dict.fromkeys(("enable_prompt_embeds", "generation_config", "language_model_only", "logprobs_mode"), ""),
    **dict.fromkeys(("reasoning_parser", "structured_outputs_config", "tokenizer"), ""),
}
# All the keys that a model with `engine: remote` has a use for.
_REMOTE_KEYS = (
    "source", "engine", "url", "api_key_env", "aliases", "decoder.max_running", "decoder.min_replicas",
    "decoder.max_replicas", "decoder.gpus", "dialect", "page_prompt",
)  # fmt: skip


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown_key(key, cls))
        return data


def unknown_key(key: object, schema: type[BaseModel]) -> str:
    near = get_close_matches(str(key).lower(), schema.model_fields, 1)
    advice = f"Did you mean {near[0]}?" if near else f"The keys are {', '.join(schema.model_fields)}"
    return f"unknown key '{key}'. {advice}"


class Replicas(Settings):
    min_replicas: NonNegativeInt = 1
    max_replicas: PositiveInt | None = None

    @property
    def replica_limit(self) -> int:
        return self.max_replicas or max(self.min_replicas, 1)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_replicas > self.replica_limit:
            raise ValueError(f"min_replicas ({self.min_replicas}) is above max_replicas ({self.replica_limit})")
        return self


class StageSettings(Replicas):
    pool: str | None = None
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None
    gpu_memory: Annotated[float, Field(gt=0, le=1)] | None = None
    dtype: DType | None = None

    @property
    def fixed_gpus(self) -> float | None:
        """The GPUs that a replica needs, or None if its pool decides that."""
        return self.gpus

    @model_validator(mode="after")
    def _within_share(self) -> Self:
        if self.gpu_memory and self.gpu_memory > (self.fixed_gpus or 0):
            raise ValueError("gpu_memory lowers the share that gpus sets, so set gpus to at least as much")
        return self


class EncoderSettings(StageSettings):
    quantization: Literal["fp8"] | None = None


class ParallelSettings(StageSettings):
    """A stage whose replicas may each take several GPUs, one for each rank."""

    gpus: Annotated[float, Field(ge=0)] | None = None
    tensor_parallel: PositiveInt = 1
    span_nodes: bool = False

    @property
    def ranks(self) -> int:
        return self.tensor_parallel

    @property
    def fixed_gpus(self) -> float | None:
        return self.ranks if self.gpus is None and self.ranks > 1 else self.gpus

    @model_validator(mode="after")
    def _a_gpu_each(self) -> Self:
        keys = [key for key in type(self).model_fields if key.endswith("_parallel")]
        if self.gpus and max(self.gpus, 1) != self.ranks:
            raise ValueError(
                f"gpus is {self.gpus:g}, but {' x '.join(keys)} is {self.ranks}, and each of those ranks takes one GPU"
            )
        if self.span_nodes and self.ranks == 1:
            raise ValueError(f"span_nodes needs {' or '.join(keys)} above 1")
        return self


class DecoderSettings(ParallelSettings):
    max_running: PositiveInt = 64
    kv_cache_tokens: Annotated[int, Field(ge=32)] | None = None
    drafters: tuple[Literal["text", "mtp"], ...] = ("text", "mtp")
    pipeline_parallel: PositiveInt = 1
    quantization: str | None = None
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    speculative: dict[str, Any] | None = None
    vllm: dict[str, Any] = {}

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def vllm_keys(self) -> list[str]:
        """The keys in use that only vLLM can honour."""
        keys = {"tensor_parallel", "pipeline_parallel", "quantization", "speculative", "vllm"}
        return [f"decoder.{key}" for key in self.model_dump(include=keys, exclude_defaults=True)]

    @model_validator(mode="after")
    def _not_reserved(self) -> Self:
        for key in sorted(self.vllm.keys() & _VLLM_RESERVED.keys()):
            instead = f"; set {_VLLM_RESERVED[key]} instead" if _VLLM_RESERVED[key] else ""
            raise ValueError(f"vllm.{key} is set by Triptych{instead}")
        return self


class Source(Settings):
    source: Annotated[str, Field(min_length=1)]
    revision: str | None = None


class Lora(Source):
    name: ModelName | None = None
    weight_name: str | None = None
    scale: float = 1.0


_BARE_SOURCE = BeforeValidator(lambda v: {"source": v} if isinstance(v, str) else v)


class DiffusionSettings(ParallelSettings):
    max_running: PositiveInt = 4
    num_inference_steps: Steps | None = None
    guidance_scale: Guidance | None = None
    variant: str | None = None
    loras: tuple[Annotated[Lora, _BARE_SOURCE], ...] = ()
    cpu_offload: Literal["none", "auto", "model", "sequential"] = "none"
    compile: bool = False
    quantization: Literal["fp8"] | None = None
    step_cache_threshold: Annotated[float, Field(ge=0, le=1)] = 0.0

    @model_validator(mode="after")
    def _lora_names_differ(self) -> Self:
        names = [lora.name for lora in self.loras if lora.name]
        if len(set(names)) < len(names):
            raise ValueError("two of the loras have the same name")
        return self


class VaeSettings(StageSettings):
    tiling: bool = False
    safety_checker: bool = True
    compile: bool = False


class LayoutSettings(StageSettings):
    source: Annotated[str, Field(min_length=1)] = "PaddlePaddle/PP-DocLayoutV3_safetensors"
    revision: str | None = None


class Rewrite(Settings):
    model: ModelName
    instruction: str = (
        "Rewrite the user's request as one vivid description of a picture, in at most 50 words. "
        "Keep all that it asks for. Reply with the description alone."
    )
    max_tokens: PositiveInt = 256


def _template_text(value: str) -> str:
    """A file is read with the config, so that every replica gets the same template on any node."""
    if _JINJA_TAG.search(value):
        return value
    try:
        text = Path(value).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ValueError(f"it is neither a Jinja template nor a file that can be read: {error}") from error
    if not _JINJA_TAG.search(text):
        raise ValueError(f"{value} holds no Jinja template")
    if Path(value).suffix == ".json":
        raise ValueError(f"{value} is JSON; give a file that holds only the template, such as chat_template.jinja")
    return text


class ModelSettings(Source):
    kind: str | None = None
    weights: Literal["checkpoint", "random"] = "checkpoint"
    aliases: tuple[ModelName, ...] = ()
    engine: Literal["auto", "vllm", "native", "remote"] = "auto"
    url: str | None = None
    api_key_env: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    trust_remote_code: bool = False
    family: Literal["auto", "generic", "whole"] = "auto"
    chat_template: Annotated[str, AfterValidator(_template_text)] | None = None
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    jpeg_decoding: Literal["full", "reduced"] = "full"
    placement: Literal["split", "together", "auto"] = "split"
    dtype: DType = "auto"
    video_positions: Literal["default", "vllm", "transformers"] = "default"
    dialect: DialectName | None = None
    page_prompt: Annotated[str, Field(min_length=1)] | None = None
    layout: Annotated[LayoutSettings, _BARE_SOURCE] | None = None
    encoder: EncoderSettings = EncoderSettings()
    decoder: DecoderSettings = DecoderSettings()
    diffusion: DiffusionSettings = DiffusionSettings()
    vae: VaeSettings = VaeSettings()
    stages: dict[str, StageSettings] = {}
    adapters: dict[ModelName, Annotated[Source, _BARE_SOURCE]] = {}
    rewrite: Annotated[Rewrite, BeforeValidator(lambda v: {"model": v} if isinstance(v, str) else v)] | None = None

    def stage(self, name: str) -> StageSettings:
        """The built-in kinds' stages have keys of their own. Any other's settings are under `stages`."""
        own_key = getattr(self, name, None)
        return own_key if isinstance(own_key, StageSettings) else self.stages.get(name, StageSettings())

    @property
    def is_remote(self) -> bool:
        return self.engine == "remote"

    @property
    def changed(self) -> list[str]:
        """The keys that are not at their defaults. A stage's are spelt `stage.key`."""
        given = self.model_dump(exclude_defaults=True)
        stages = {name: given.pop(name, {}) for name, value in self if isinstance(value, StageSettings)}
        return [*given, *(f"{name}.{key}" for name, keys in stages.items() for key in keys)]

    @property
    def vllm_keys(self) -> list[str]:
        """The keys in use that need vLLM. The native engine quantises to FP8, but only if the config names it."""
        is_native_fp8 = self.engine == "native" and self.decoder.quantization == "fp8"
        return [key for key in self.decoder.vllm_keys if not (is_native_fp8 and key == "decoder.quantization")]

    def dtype_of(self, name: str) -> DType:
        return self.stage(name).dtype or self.dtype

    @model_validator(mode="after")
    def _pixels_ordered(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        moot = sorted(self.encoder.model_dump(exclude_defaults=True, exclude={"dtype", "quantization"}))
        if self.placement == "together" and moot:
            raise ValueError(
                f"with placement 'together' the encoder runs in the decoder's replicas: set {', '.join(moot)} "
                "under decoder, or for an image model under diffusion, and not under encoder"
            )
        if self.decoder.span_nodes and (self.placement == "together" or self.adapters):
            raise ValueError("span_nodes does not go with placement 'together', or with adapters")
        return self

    @model_validator(mode="after")
    def _engine_can(self) -> Self:
        # Whether it can shard a decoder depends on the family, which is not known yet.
        keys = [key for key in self.vllm_keys if key != "decoder.tensor_parallel"]
        if self.engine == "native" and keys:
            raise ValueError(f"the native engine cannot honour {', '.join(keys)}; set engine: vllm")
        return self

    @model_validator(mode="after")
    def _remote_keys(self) -> Self:
        if not self.is_remote:
            if self.url or self.api_key_env:
                raise ValueError("url and api_key_env are for engine: remote")
            return self
        url = urlsplit(self.url or "")
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("engine: remote needs a url, such as http://localhost:8001/v1")
        if url.username or url.password:
            raise ValueError("url must hold no credentials; name the key's environment variable in api_key_env")
        if self.decoder.gpus:
            raise ValueError("a remote model takes no GPU, so leave out decoder.gpus")
        if unused := [key for key in self.changed if key not in _REMOTE_KEYS and not key.startswith("layout.")]:
            raise ValueError(f"a remote model has no use for {', '.join(unused)}")
        return self


class Limits(Settings):
    max_body_bytes: PositiveInt = 32 * MIB
    max_buffered_bytes: PositiveInt = 512 * MIB
    max_pixels: PositiveInt = 80_000_000
    max_images: PositiveInt = 64
    max_output_pixels: PositiveInt = 2048 * 2048
    max_steps: Steps = 200
    max_pages: PositiveInt = 2000
    max_video_seconds: PositiveFloat = 3600.0
    max_video_frames: PositiveInt = 768
    max_audio_seconds: PositiveFloat = 300.0
    max_transcription_seconds: PositiveFloat = 4 * 3600.0
    decode_seconds: PositiveFloat = 300.0
    render_seconds: PositiveFloat = 30.0
    max_file_bytes: PositiveInt = 512 * MIB
    max_unpacked_bytes: PositiveInt = 512 * MIB
    max_stored_bytes: PositiveInt = 10_240 * MIB
    max_response_bytes: NonNegativeInt = 1024 * MIB
    max_response_days: PositiveFloat = 30.0
    max_requests: PositiveInt = 128
    max_waiting_bytes: NonNegativeInt = 1024 * MIB
    max_retries: NonNegativeInt = 2
    drain_seconds: PositiveFloat = 300.0
    fetch_seconds: PositiveFloat = 10.0
    allowed_networks: tuple[IPv4Network | IPv6Network, ...] = ()
    allowed_folders: tuple[Path, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _refusing_at_a_given_limit(cls, data: Any) -> Any:
        """In 0.1.0, `max_requests` said when the 429s begin. It still does in a config that sets only that."""
        if isinstance(data, dict) and "max_requests" in data:
            return {"max_waiting_bytes": 0} | data
        return data


# A job's inputs are the operator's own, so files may be large and on the local network. A cloud's metadata address
# is link-local, and stays barred.
_LOCAL_NETWORKS = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "127.0.0.0/8", "::1/128")
JOB_LIMITS = {
    "max_body_bytes": 2**30,
    "fetch_seconds": 60,
    "allowed_networks": tuple(map(ip_network, _LOCAL_NETWORKS)),
}
