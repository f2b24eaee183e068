"""ERNIE-4.5-VL's vision encoder."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from transformers.models.ernie4_5_vl_moe import modeling_ernie4_5_vl_moe as modeling

from triptych.models.loader import EncoderLoader
from triptych.models.mrope.encoder import PatchEncoder
from triptych.models.mrope.hf_processor import HfMRopeProcessor


class ErnieEncoder(PatchEncoder):
    """The vision model sees single frames, and the resampler merges each pair."""

    def __init__(self, config: Any, image_processor: Any) -> None:
        visual: Any = modeling.Ernie4_5_VLMoeVisionTransformerPretrainedModel(config.vision_config)
        # transformers' wrapper reads this layer's `weight`, which a packed layer or one with an adapter does not have.
        visual.patch_embed = nn.Sequential(OrderedDict(proj=visual.patch_embed.proj))
        super().__init__(visual, image_processor, frames_per_step=1)
        self.resampler_model = modeling.Ernie4_5_VLMoeVariableResolutionResamplerModel(config)

    def encode(self, patches: Tensor, grids: Tensor) -> Tensor:
        grids = grids.to(patches.device)
        return self.resampler_model(self.visual(patches, grids).last_hidden_state, grids)


class ErnieEncoderLoader(EncoderLoader[HfMRopeProcessor]):
    def build(self) -> ErnieEncoder:
        return ErnieEncoder(self.processor.config, self.processor.image_processor)
