"""The vision encoders of Qwen2-VL, Qwen2.5-VL and Qwen3-VL."""

from collections.abc import Sequence

from torch import Tensor, nn

from triptych.models.loader import EncoderLoader
from triptych.models.mrope.encoder import PatchEncoder
from triptych.models.mrope.hf_processor import HfMRopeProcessor
from triptych.models.qwen_vl.qwen2_vision import Qwen2VisionModel, Qwen25VisionModel
from triptych.models.qwen_vl.vision import Qwen3VisionModel


class PackedEncoder(PatchEncoder):
    def encode(self, patches: Tensor, grids: Tensor) -> Tensor:
        return self.visual(patches, [(rows, columns) for _, rows, columns in grids.tolist()])


class Qwen2VlEncoderLoader(EncoderLoader[HfMRopeProcessor]):
    def build(self) -> nn.Module:
        return PackedEncoder(Qwen2VisionModel(self.processor.config.vision_config), self.processor.image_processor)


class Qwen25VlEncoderLoader(EncoderLoader[HfMRopeProcessor]):
    def build(self) -> nn.Module:
        return PackedEncoder(Qwen25VisionModel(self.processor.config.vision_config), self.processor.image_processor)


class Qwen3VlEncoderLoader(EncoderLoader[HfMRopeProcessor]):
    @property
    def deepstack_blocks(self) -> Sequence[int]:
        return self.processor.config.vision_config.deepstack_visual_indexes

    def build(self) -> nn.Module:
        visual = Qwen3VisionModel(self.processor.config.vision_config, self.deepstack_blocks)
        return PackedEncoder(visual, self.processor.image_processor)

    def checkpoint_name(self, name: str) -> str:
        return name.replace(".mlp.fc", ".mlp.linear_fc")
