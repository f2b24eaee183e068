"""ERNIE-4.5-VL's processor."""

from typing import Any

from transformers import PreTrainedConfig

from triptych.errors import LoadError
from triptych.models.llama.decoder import Traits
from triptych.models.mrope.hf_processor import HfMRopeProcessor
from triptych.text.mrope import MRopeRule


class ErnieProcessor(HfMRopeProcessor):
    traits = Traits(adjacent_pairs=True, layout="time_last")
    mrope_section = (22, 22, 20)

    def read_config(self) -> PreTrainedConfig:
        if self.model.checkpoint.config.get("model_type") != "ernie4_5_vl_moe":
            raise LoadError(
                "config.json is in the vendor's format, which needs the vendor's code. Set revision to the "
                "conversion that transformers' page on ERNIE 4.5 VL names, such as refs/pr/11"
            )
        return super().read_config()

    @property
    def rule(self) -> MRopeRule:
        return MRopeRule(ignores_time=self.model.settings.video_positions != "vllm")

    @property
    def vllm_config(self) -> dict[str, Any]:
        raise LoadError("vLLM takes no embeddings for ERNIE-4.5-VL, which runs on the native engine")
