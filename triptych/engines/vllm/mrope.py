"""One of vLLM's own text decoders, taking our embeddings and explicit M-RoPE positions as multimodal fields.

vLLM's `prompt_embeds` would silently get the positions of text. Requests come ready-made from `mrope_input`, so the
processor here serves only vLLM's dummy runs.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import (
    SupportsEagle3,
    SupportsLoRA,
    SupportsMRoPE,
    SupportsMultiModal,
    SupportsPP,
)
from vllm.model_executor.models.module_mapping import MultiModelKeys
from vllm.model_executor.models.qwen3_vl import Qwen3LLMForCausalLM
from vllm.model_executor.models.qwen3_vl_moe import Qwen3MoeLLMForCausalLM
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper, init_vllm_registered_model
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import BaseDummyInputsBuilder, BaseMultiModalProcessor, BaseProcessingInfo
from vllm.sequence import IntermediateTensors

from triptych.engines.vllm.mrope_input import ITEM_ROWS, MODALITY, dummy_input
from triptych.models.registry import MROPE

_OTHER_PREFIXES: tuple[str, ...] = (*MROPE.encoder_prefixes, "talker.", "token2wav.", "mtp.")


class Info(BaseProcessingInfo):
    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {MODALITY: None}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Mapping[str, int]) -> Mapping[str, int]:
        return {MODALITY: min(ITEM_ROWS, seq_len)}


class NoDummies(BaseDummyInputsBuilder):
    def get_dummy_text(self, mm_counts: Any) -> str:
        return ""

    def get_dummy_mm_data(self, seq_len: int, mm_counts: Any, mm_options: Any) -> dict[str, Any]:
        return {}


class Processor(BaseMultiModalProcessor):
    def _get_mm_fields_config(self, hf_inputs: Any, hf_processor_mm_kwargs: Any) -> dict[str, Any]:
        return {}

    def _get_prompt_updates(self, mm_items: Any, hf_processor_mm_kwargs: Any, out_mm_kwargs: Any) -> list[Any]:
        return []

    def apply(self, inputs: Any, timing_ctx: Any) -> Any:
        config = self.info.ctx.model_config
        return dummy_input(min(ITEM_ROWS, config.max_model_len), config.hf_config.row_width, config.dtype)


@MULTIMODAL_REGISTRY.register_processor(Processor, info=Info, dummy_inputs=NoDummies)
class MRopeDecoder(nn.Module, SupportsMultiModal, SupportsMRoPE, SupportsLoRA, SupportsPP, SupportsEagle3):
    """Its config is the processor's `vllm_config`, and its weights are the published checkpoint's."""

    packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_regex={re.compile(pattern): replacement for pattern, replacement in MROPE.tensor_renames},
        orig_to_new_prefix={"model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
    )

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        if config.model_type == "glm4":
            self.packed_modules_mapping = self.packed_modules_mapping | {"gate_up_proj": ["gate_up_proj"]}
        # Qwen3-VL's rows also hold DeepStack features for its first layers. CUDA graphs need those at a fixed address.
        depth = config.row_width // config.hidden_size - 1
        max_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self.deepstack = torch.zeros(depth, max_tokens, config.hidden_size)
        self._upload_stream = torch.cuda.Stream() if self.deepstack.is_cuda else None
        if depth:
            decoder_class = Qwen3MoeLLMForCausalLM if config.model_type == "qwen3_moe" else Qwen3LLMForCausalLM
            self.language_model = decoder_class(vllm_config=vllm_config, prefix="language_model")
        else:
            self.language_model = init_vllm_registered_model(
                vllm_config, prefix="language_model", architectures=[config.decoder_class]
            )
        self.make_empty_intermediate_tensors = self.language_model.make_empty_intermediate_tensors

    def get_mm_mapping(self) -> MultiModelKeys:
        return MultiModelKeys.from_string_field(language_model="language_model")

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: list[Any], **_: Any
    ) -> tuple[Tensor, int]:
        """After a pre-emption, the tokens may include part of the answer."""
        given = [feature.data["positions"].data for feature in mm_features]
        positions = torch.cat([torch.empty(3, 0, dtype=torch.long), *given], dim=1)
        delta = int(positions.max()) + 1 - positions.shape[1] if given else 0
        later = torch.arange(positions.shape[1], len(input_tokens)) + delta
        return torch.cat((positions, later.expand(3, -1)), dim=1), delta

    def embed_multimodal(self, rows: Iterable[Tensor], **_: Any) -> tuple[Tensor, ...]:
        """The copies have a stream of their own, so that they neither wait for the running step nor delay this one."""
        if not self.deepstack.is_cuda:
            return tuple(rows)
        with torch.cuda.stream(self._upload_stream):
            uploaded = tuple(each.to(self.deepstack.device) for each in rows)
        for each in uploaded:
            each.record_stream(torch.cuda.current_stream())
        return uploaded

    def embed_input_ids(
        self, input_ids: Tensor, multimodal_embeddings: Any = None, *, is_multimodal: Any = None
    ) -> Tensor:
        x = self.language_model.embed_input_ids(input_ids)
        if len(self.deepstack):
            self.deepstack[:, : len(x)] = 0
        if multimodal_embeddings is not None and len(multimodal_embeddings):
            indices = is_multimodal.nonzero()[:, 0].to(x.device, non_blocking=True)
            parts = torch.cat(list(multimodal_embeddings)).to(x.dtype).unflatten(1, (-1, x.shape[1])).transpose(0, 1)
            x[indices] = parts[0]
            self.deepstack[:, indices] = parts[1:]
        return x

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        **_: Any,
    ) -> Any:
        extra_inputs = {}
        if len(self.deepstack) and get_pp_group().is_first_rank:
            parts = enumerate(self.deepstack[:, : positions.shape[-1]])
            extra_inputs["deepstack_input_embeds"] = IntermediateTensors(
                {f"deepstack_input_embeds_{i}": p for i, p in parts}
            )
        return self.language_model.model(
            input_ids, positions, intermediate_tensors, inputs_embeds=inputs_embeds, **extra_inputs
        )

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.language_model.compute_logits(hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        unused = _OTHER_PREFIXES
        if self.config.tie_word_embeddings:
            unused += ("lm_head.",)
        ours = ((name, tensor) for name, tensor in weights if not MROPE.rename(name).startswith(unused))
        return set(AutoWeightsLoader(self).load_weights(ours, mapper=self.hf_to_vllm_mapper))
