"""GLM-4V's vision encoder."""

from transformers.models.glm4v.modeling_glm4v import Glm4vVisionModel

from triptych.models.mrope.encoder import PatchEncoderLoader


class Glm4vEncoderLoader(PatchEncoderLoader):
    vision_model_class = Glm4vVisionModel
