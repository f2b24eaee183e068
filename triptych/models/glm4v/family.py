"""GLM-4V, with a dense decoder."""

from copy import deepcopy

from transformers import Glm4vConfig, PreTrainedConfig
from transformers.models.glm4v.image_processing_glm4v import smart_resize
from transformers.models.glm4v.modeling_glm4v import Glm4vVisionModel

from triptych.models.family import reading_config
from triptych.models.llama.decoder import Traits
from triptych.models.mrope.library import LibraryFamily
from triptych.text.mrope import MRopeRule
from triptych.types import ClipInfo

_MEDIA_TOKEN_KEYS = [f"{kind}{part}_token_id" for kind in ("image", "video") for part in ("", "_start", "_end")]
_TOP_LEVEL_KEYS = {"architectures", "model_type", "vision_config", "dtype", "torch_dtype", "tie_word_embeddings"}
_TOP_LEVEL_KEYS.update(_MEDIA_TOKEN_KEYS)


class Glm4v(LibraryFamily):
    tower_class = Glm4vVisionModel
    bounds_whole_video = True
    wraps_answers = True
    traits = Traits(qkv_bias=True, output_norms=True, stored_gate_up=True, adjacent_pairs=True, layout="bands")
    sections = 8, 12, 12
    on_vllm = "glm4", "Glm4ForCausalLM"
    rule = MRopeRule(block_per_step=True)

    def read_config(self) -> PreTrainedConfig:
        """An older config has the decoder's keys at its top level, where transformers ignores them."""
        given = deepcopy(self.model.checkpoint.config)
        if given.get("text_config"):
            return super().read_config()
        top = {key: value for key, value in given.items() if key in _TOP_LEVEL_KEYS}
        text = {key: value for key, value in given.items() if key not in _TOP_LEVEL_KEYS}
        with reading_config():
            return Glm4vConfig(text_config=text, **top)

    def resized_image(self, height: int, width: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
        """GLM's bounds count an image once for each frame of a time step."""
        frames = self.processor.image_processor.temporal_patch_size
        return smart_resize(frames, height, width, frames, self.token_side, min_pixels, max_pixels)

    def clip_placeholder(self, clip: ClipInfo) -> str:
        """Each step is written as an image and its time, which versions spell in their own ways."""
        return "".join(self.processor.replace_frame_token_id(s.seconds, s.rows * s.columns) for s in clip.steps)
