"""ERNIE-4.5-VL."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.ernie4_5_vl_moe import modeling_ernie4_5_vl_moe as library

from triptych.errors import LoadError
from triptych.models.ernie.decoder import Ernie
from triptych.models.llama.decoder import Traits
from triptych.models.mrope.library import LibraryFamily, PatchTower
from triptych.models.network import Network
from triptych.text.mrope import MRopeRule


class ResampledTower(PatchTower):
    """The tower sees single frames, and the resampler merges each pair."""

    def __init__(self, config: Any, processor: Any) -> None:
        visual: Any = library.Ernie4_5_VLMoeVisionTransformerPretrainedModel(config.vision_config)
        # The library's wrapper reads this layer's weight, which a packed or adapted layer does not show.
        visual.patch_embed = nn.Sequential(OrderedDict(proj=visual.patch_embed.proj))
        super().__init__(visual, processor, frames=1)
        self.resampler_model = library.Ernie4_5_VLMoeVariableResolutionResamplerModel(config)

    def encode(self, patches: Tensor, grids: Tensor) -> Tensor:
        return self.resampler_model(self.visual(patches, grids).last_hidden_state, grids)


class ErnieVl(LibraryFamily):
    traits = Traits(adjacent_pairs=True, layout="time_last")
    sections = 22, 22, 20

    def read_config(self) -> PreTrainedConfig:
        if self.model.checkpoint.config.get("model_type") != "ernie4_5_vl_moe":
            raise LoadError(
                "config.json is in the vendor's format, which needs the vendor's code. Set revision to the "
                "conversion that transformers' page on ERNIE 4.5 VL names, such as refs/pr/11"
            )
        return super().read_config()

    @property
    def rule(self) -> MRopeRule:
        return MRopeRule(ignores_time=not self.like_vllm)

    @property
    def vllm_config(self) -> dict[str, Any]:
        raise LoadError("vLLM takes no embeddings for ERNIE-4.5-VL, which runs on the native engine")

    def build_encoder(self) -> nn.Module:
        return ResampledTower(self.config, self.processor.image_processor)

    def build_decoder(self) -> Network:
        names = [f"{kind}{part}_token_id" for kind in ("image", "video") for part in ("_start", "", "_end")]
        return Ernie(self.text_config, self.traits, [getattr(self.config, name) for name in names])
