"""The M-RoPE plugin around Qwen3.5's text decoder, whose recurrent states vLLM must know of before it builds one."""

from typing import Any

import torch
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid
from vllm.model_executor.models.qwen3_5 import Qwen3_5ForCausalLM
from vllm.multimodal import MULTIMODAL_REGISTRY

from triptych.engines.vllm.mrope import Info, MRopeDecoder, NoDummies, Processor


@MULTIMODAL_REGISTRY.register_processor(Processor, info=Info, dummy_inputs=NoDummies)
class HybridMRopeDecoder(MRopeDecoder, HasInnerState, IsHybrid):
    packed_modules_mapping = Qwen3_5ForCausalLM.packed_modules_mapping

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> tuple[torch.dtype, ...]:
        return Qwen3_5ForCausalLM.get_mamba_state_dtype_from_config(vllm_config)

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> tuple[tuple[int, ...], ...]:
        return Qwen3_5ForCausalLM.get_mamba_state_shape_from_config(vllm_config)

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[Any, ...]:
        return Qwen3_5ForCausalLM.get_mamba_state_copy_func()
