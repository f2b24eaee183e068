"""A model's settings as vLLM's engine arguments."""

from pathlib import Path
from typing import Any

import torch

from triptych.engines.vllm.folders import fitted_tokenizer, with_config
from triptych.engines.vllm.whole_processor import WholeProcessor, WholeVisionProcessor
from triptych.errors import LoadError
from triptych.models.mrope.processor import MRopeProcessor
from triptych.models.processor import Processor
from triptych.runtime.devices.device import cpu_cache_tokens, cpu_has_bfloat16

# Each slot reserves GPU memory. vLLM swaps further adapters in from the host.
_MAX_GPU_LORA_SLOTS = 4
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# vLLM keeps one block of its cache for padding, and rounds down to whole blocks, of up to 128 tokens.
_SPARE_TOKENS = 255
# The default size of the KV cache on a shared GPU. Unlike the native engine's, it cannot grow.
_SHARED_CACHE_TOKENS = 65_536
_SHARED_GPU_WORKER = "triptych.engines.vllm.worker.SharedGpuWorker"


def engine_arguments(processor: Processor, gpu_memory: float, cache: Path, sleeps: bool = False) -> dict[str, Any]:
    """`gpu_memory` is the replica's fraction of each of its GPUs, or 0. `cache` keeps the files made for vLLM."""
    model = processor.model
    decoder = processor.model.settings.decoder
    dtype = model.settings.dtype_of("decoder")
    if dtype == "auto" and not gpu_memory:
        dtype = "bfloat16" if cpu_has_bfloat16() else "float32"
    arguments: dict[str, Any] = {
        "dtype": dtype,
        "generation_config": "vllm",  # The decoder stage has already applied the checkpoint's defaults.
        "max_model_len": -1,  # The model's context, or what the KV cache holds.
        "max_num_seqs": decoder.max_running,
        "enable_prefix_caching": True,
        "scheduling_policy": "priority",  # Batches come after live requests.
        "structured_outputs_config": {"backend": "guidance"},
        "skip_tokenizer_init": not processor.has_tokenizer,
        "load_format": "dummy" if model.has_random_weights else "safetensors",
        "trust_remote_code": model.settings.trust_remote_code and isinstance(processor, WholeProcessor),
        "use_tqdm_on_load": False,
        "tensor_parallel_size": decoder.tensor_parallel,
        "pipeline_parallel_size": decoder.pipeline_parallel,
        "quantization": decoder.quantization,
        "kv_cache_dtype": decoder.kv_cache_dtype,
        "speculative_config": dict(decoder.speculative) if decoder.speculative else None,
    }
    spans_nodes = decoder.span_nodes and gpu_memory
    if processor.vllm_config and spans_nodes:
        raise LoadError("this model does not go with span_nodes")
    if processor.vllm_config:
        arguments["model"] = str(with_config(model.download(), processor.vllm_config, cache))
    elif spans_nodes and model.checkpoint.on_hub:
        # Each node downloads for itself.
        arguments |= {"model": model.checkpoint.source, "revision": model.checkpoint.revision}
    else:
        arguments["model"] = str(model.download())
    # Other nodes cannot read our folder, and a model that runs whole needs all its tokenizer's settings.
    can_replace_tokenizer = processor.has_tokenizer and not spans_nodes and not isinstance(processor, WholeProcessor)
    config = processor.vllm_config or model.checkpoint.config
    if can_replace_tokenizer and (folder := fitted_tokenizer(processor.vocabulary, config, cache)):
        arguments["tokenizer"] = str(folder)
    if decoder.ranks > 1:
        arguments["distributed_executor_backend"] = "ray" if spans_nodes else "mp"
    if isinstance(processor, MRopeProcessor):
        # Items of one name differ in their positions, so vLLM must not keep one in place of another.
        arguments["mm_processor_cache_gb"] = 0
        if state_dtype := getattr(processor.text_config, "mamba_ssm_dtype", None):
            # vLLM reads this key only for its own architectures, and would round our plugin's states to 16 bits.
            arguments["mamba_ssm_cache_dtype"] = state_dtype
    elif model.has_encoder:
        arguments |= {"language_model_only": True, "enable_prompt_embeds": True}
    elif isinstance(processor, WholeVisionProcessor):
        # vLLM's processor cache assumes that each processed prompt is submitted once, and ours may be refused or rerun.
        arguments |= {"mm_processor_cache_gb": 0, "limit_mm_per_prompt": {"video": 0, "audio": 0}}
    arguments |= _memory(processor, gpu_memory, dtype, sleeps)
    return arguments | _lora(processor, bool(gpu_memory), dtype) | decoder.vllm


def _memory(processor: Processor, gpu_memory: float, dtype: str, sleeps: bool) -> dict[str, Any]:
    model = processor.model
    decoder = processor.model.settings.decoder
    config = processor.text_config
    arguments: dict[str, Any] = {}
    tokens = decoder.kv_cache_tokens
    if gpu_memory and sleeps:
        arguments |= {"enable_sleep_mode": True, "sleep_mode_offload_cudagraph": True}
        # With a KV cache of a given size, vLLM only checks that this share of the GPU is free.
        arguments["gpu_memory_utilization"] = 0.01
        tokens = tokens or min(_SHARED_CACHE_TOKENS, decoder.max_running * processor.context)
    elif gpu_memory:
        beside_encoder = model.has_encoder and model.settings.placement == "together"
        arguments["gpu_memory_utilization"] = round(gpu_memory * (0.7 if beside_encoder else 0.9), 3)
        has_given_size = tokens or decoder.vllm.get("kv_cache_memory_bytes")
        if (gpu_memory < 1 or beside_encoder) and not has_given_size:
            arguments["worker_cls"] = _SHARED_GPU_WORKER
    if tokens or not gpu_memory:
        # These sizes are of what one rank stores for a token.
        layers = -(-config.num_hidden_layers // decoder.pipeline_parallel)
        kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        heads = max(kv_heads // decoder.tensor_parallel, 1)
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        token_bytes = layers * 2 * heads * width * (2 if dtype == "auto" else getattr(torch, dtype).itemsize)
        if decoder.kv_cache_dtype == "fp8":
            token_bytes = layers * 2 * heads * width
        tokens = tokens or min(cpu_cache_tokens(token_bytes), decoder.max_running * processor.context)
        arguments["kv_cache_memory_bytes"] = (tokens + _SPARE_TOKENS) * token_bytes
    return arguments


def _lora(processor: Processor, on_gpu: bool, dtype: str) -> dict[str, Any]:
    ranks = [adapter.decoder_rank for adapter in processor.model.adapters.values() if adapter.decoder_layers]
    if not ranks:
        return {}
    if on_gpu and dtype == "float32":
        raise LoadError("on a GPU, vLLM runs adapters only in 16-bit dtypes, and the decoder's is float32")
    if max(ranks) > _LORA_RANKS[-1]:
        raise LoadError(f"an adapter has rank {max(ranks)}, and vLLM takes up to {_LORA_RANKS[-1]}")
    # On a CPU, vLLM 0.32 wrongly applies its last slot's adapter to requests that have none. A spare slot, which stays
    # empty, makes that harmless.
    default_slots = min(len(ranks), _MAX_GPU_LORA_SLOTS) if on_gpu else len(ranks) + 1
    slots = processor.model.settings.decoder.vllm.get("max_loras", default_slots)
    return {
        "enable_lora": True,
        "max_lora_rank": next(rank for rank in _LORA_RANKS if rank >= max(ranks)),
        "max_loras": slots,
        "max_cpu_loras": max(len(ranks), slots),
    }
