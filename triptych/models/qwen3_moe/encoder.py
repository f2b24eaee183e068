"""The vision encoder of Qwen3-VL with experts, which is the dense model's under another name."""

from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import Qwen3VLMoeVisionModel

from triptych.models.mrope.encoder import PatchEncoderLoader
from triptych.models.qwen_vl.encoder import DeepStackEncoder


class Qwen3VlMoeEncoderLoader(PatchEncoderLoader):
    vision_model_class = Qwen3VLMoeVisionModel
    encoder_class = DeepStackEncoder
