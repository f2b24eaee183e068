"""Idefics3's vision encoder: transformers' SigLIP model and connector."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import normalize
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from triptych.models.idefics3.processor import Idefics3Processor
from triptych.models.loader import EncoderLoader


class Idefics3Encoder(nn.Module):
    def __init__(self, config: Any, image_processor: Any) -> None:
        super().__init__()
        self.vision_model = Idefics3VisionTransformer(config.vision_config)
        self.connector = Idefics3Connector(config)
        self.scale = image_processor.rescale_factor
        self.mean = list(image_processor.image_mean)
        self.std = list(image_processor.image_std)

    def forward(self, tiles: list[Tensor]) -> list[Tensor]:
        """Each tile is uint8 [3, side, side]."""
        pixels = normalize(torch.stack(tiles) * self.scale, self.mean, self.std, inplace=True)
        hidden = self.vision_model(pixels.to(self.vision_model.dtype)).last_hidden_state
        return list(self.connector(hidden))


class Idefics3EncoderLoader(EncoderLoader[Idefics3Processor]):
    def build(self) -> Idefics3Encoder:
        return Idefics3Encoder(self.processor.config, self.processor.image_processor)

    def checkpoint_name(self, name: str) -> str:
        return f"model.{name}"
