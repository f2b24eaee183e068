"""The encoder of an M-RoPE family whose patches are cut by transformers' processor."""

from typing import Any

import torch
from torch import Tensor, nn

from triptych.models.loader import EncoderLoader
from triptych.models.mrope.hf_processor import HfMRopeProcessor


class PatchEncoder(nn.Module):
    """A piece is the patches of one time step, as uint8 [1, rows, columns, 3, frames, pixels].

    An image has one frame, which is repeated to the `frames_per_step` that the vision model takes.
    """

    def __init__(self, visual: nn.Module, image_processor: Any, frames_per_step: int | None = None) -> None:
        super().__init__()
        self.visual = visual
        self.frames_per_step = frames_per_step or image_processor.temporal_patch_size
        self.merge_size = image_processor.merge_size
        mean_std = torch.tensor((image_processor.image_mean, image_processor.image_std))
        self.mean_std = nn.Buffer((mean_std / image_processor.rescale_factor)[:, :, None, None], persistent=False)

    def forward(self, pieces: list[Tensor]) -> list[Tensor]:
        mean, std = self.mean_std
        patches = torch.cat([piece.flatten(0, 2).expand(-1, -1, self.frames_per_step, -1) for piece in pieces])
        grids = torch.tensor([piece.shape[:3] for piece in pieces])
        dtype = next(self.parameters()).dtype
        embeddings = self.encode(((patches - mean) / std).flatten(1).to(dtype), grids)
        return list(embeddings.split([piece.shape[1] * piece.shape[2] // self.merge_size**2 for piece in pieces]))

    def encode(self, patches: Tensor, grids: Tensor) -> Tensor:
        """`grids` are on the host, where a model can read them without waiting for its device."""
        return self.visual(patches, grids.to(patches.device)).pooler_output


class PatchEncoderLoader(EncoderLoader[HfMRopeProcessor]):
    """For a vision model that is transformers' own."""

    vision_model_class: Any

    def build(self) -> nn.Module:
        visual = self.vision_model_class(self.processor.config.vision_config)
        return PatchEncoder(visual, self.processor.image_processor)
