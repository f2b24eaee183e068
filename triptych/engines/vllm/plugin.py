"""vLLM calls this in each of its processes, through the entry point group `vllm.general_plugins`."""

from triptych.models.registry import HYBRID_MROPE_DECODER, MROPE_DECODER, PREFIX_MBART


def register() -> None:
    from vllm import ModelRegistry

    # By name, so that a process which runs another model never imports ours.
    ModelRegistry.register_model(PREFIX_MBART, "triptych.engines.vllm.mbart:PrefixMBart")
    ModelRegistry.register_model(MROPE_DECODER, "triptych.engines.vllm.mrope:MRopeDecoder")
    ModelRegistry.register_model(HYBRID_MROPE_DECODER, "triptych.engines.vllm.hybrid:HybridMRopeDecoder")
