"""Qwen3.5's vision encoder, which is Qwen3-VL's without DeepStack. The MoE models have the same one."""

from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel

from triptych.models.mrope.encoder import PatchEncoderLoader


class Qwen35EncoderLoader(PatchEncoderLoader):
    vision_model_class = Qwen3_5VisionModel
