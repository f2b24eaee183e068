"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

from triptych.models.llama.decoder import Traits
from triptych.models.mrope.library import LibraryFamily, PatchTower
from triptych.text.mrope import MRopeRule
from triptych.types import ClipInfo


class Qwen2Vl(LibraryFamily):
    tower_class: type = Qwen2VisionTransformerPretrainedModel
    traits = Traits(qkv_bias=True, layout="bands")
    on_vllm = "qwen2", "Qwen2ForCausalLM"

    @property
    def rule(self) -> MRopeRule:
        """The models were trained with text that resumes after a video's largest position, time included."""
        return MRopeRule(ignores_time=self.model.settings.video_positions == "transformers")


class Qwen25Vl(Qwen2Vl):
    tower_class = Qwen2_5_VisionTransformerPretrainedModel

    @property
    def rule(self) -> MRopeRule:
        return replace(super().rule, per_second=self.config.vision_config.tokens_per_second)


class DeepTower(PatchTower):
    """Each row goes on with features from the tower's middle layers, for the decoder's first ones."""

    def encode(self, patches: Tensor, grids: Tensor) -> Tensor:
        out = self.visual(patches, grids)
        return torch.cat((out.pooler_output, *out.deepstack_features), dim=1)


class Qwen3Vl(LibraryFamily):
    bounds_whole_video = True
    traits = Traits(qk_norm=True, layout="interleaved")
    sections = 24, 20, 20
    on_vllm = "qwen3", "Qwen3ForCausalLM"
    rule = MRopeRule(block_per_step=True)

    @property
    def row_width(self) -> int:
        return super().row_width * (1 + len(self.config.vision_config.deepstack_visual_indexes))

    @property
    def markers(self) -> list[str]:
        """Each of a video's steps has fences of its own, which replace the template's."""
        return [self._fenced(1), *super().markers]

    def step_time(self, times: list[float]) -> float:
        return (times[0] + times[-1]) / 2

    def clip_placeholder(self, clip: ClipInfo) -> str:
        return "".join(f"<{step.seconds:.1f} seconds>{self._fenced(step.rows * step.columns)}" for step in clip.steps)

    def build_encoder(self) -> nn.Module:
        images = self.processor.image_processor
        return DeepTower(Qwen3VLVisionModel(self.config.vision_config), images, images.temporal_patch_size)

    def _fenced(self, pads: int) -> str:
        start, end = self.spell(self.config.vision_start_token_id), self.spell(self.config.vision_end_token_id)
        return start + self.spell(self.config.video_token_id) * pads + end
