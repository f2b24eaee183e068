"""Every name that the engine takes from vLLM, which promises no stable API for most of them.

tests/on_vllm/test_interface.py fails if an upgrade moves one. Only the plugin's files and `worker.py` import vLLM
themselves, because vLLM's workers load them, and do not need its front end.
"""

from vllm import envs
from vllm.config import ModelConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import get_model_cls
from vllm.model_executor.models.registry import (
    _MULTIMODAL_MODELS,
    _TEXT_GENERATION_MODELS,
    _TRANSFORMERS_SUPPORTED_MODELS,
)
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.sampling_params import SamplingParams as VllmSamplingParams
from vllm.transformers_utils.config import get_config
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

__all__ = [
    "GENERATIVE_ARCHITECTURES",
    "AsyncEngineArgs",
    "AsyncLLM",
    "GracefulHTTPError",
    "LoRARequest",
    "ModelConfig",
    "RequestOutputKind",
    "StatLoggerBase",
    "StructuredOutputsParams",
    "UsageContext",
    "VLLMClientError",
    "VllmSamplingParams",
    "current_platform",
    "envs",
    "get_config",
    "get_model_cls",
]

GENERATIVE_ARCHITECTURES = frozenset({*_TEXT_GENERATION_MODELS, *_MULTIMODAL_MODELS, *_TRANSFORMERS_SUPPORTED_MODELS})
