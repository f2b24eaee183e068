"""The vision encoders of Qwen2-VL, Qwen2.5-VL and Qwen3-VL."""

import torch
from torch import Tensor
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

from triptych.models.mrope.encoder import PatchEncoder, PatchEncoderLoader


class DeepStackEncoder(PatchEncoder):
    """Appends features from the vision model's middle layers, which the decoder adds after its first layers."""

    def encode(self, patches: Tensor, grids: Tensor) -> Tensor:
        output = self.visual(patches, grids)
        return torch.cat((output.pooler_output, *output.deepstack_features), dim=1)


class Qwen2VlEncoderLoader(PatchEncoderLoader):
    vision_model_class = Qwen2VisionTransformerPretrainedModel


class Qwen25VlEncoderLoader(PatchEncoderLoader):
    vision_model_class = Qwen2_5_VisionTransformerPretrainedModel


class Qwen3VlEncoderLoader(PatchEncoderLoader):
    vision_model_class = Qwen3VLVisionModel
    encoder_class = DeepStackEncoder
