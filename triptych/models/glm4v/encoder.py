"""GLM-4V's vision encoders."""

from transformers.models.glm4v.modeling_glm4v import Glm4vVisionModel
from transformers.models.glm4v_moe.modeling_glm4v_moe import Glm4vMoeVisionModel

from triptych.models.mrope.encoder import PatchEncoderLoader


class Glm4vEncoderLoader(PatchEncoderLoader):
    vision_model_class = Glm4vVisionModel


class Glm4vMoeEncoderLoader(PatchEncoderLoader):
    vision_model_class = Glm4vMoeVisionModel
