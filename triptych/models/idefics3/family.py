"""Idefics3: square tiles through a SigLIP tower, then a Llama decoder."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import PreTrainedConfig

from triptych.models.idefics3.doctags import DOCTAGS, INSTRUCTION
from triptych.models.vision import Prepared, VisionFamily
from triptych.text.dialect import Dialect
from triptych.types import ChatOptions, Detail, MediaInfo, Message, Prompt

IMAGE, FENCE, OVERVIEW = "<image>", "<fake_token_around_image>", "<global-img>"


class Tower(nn.Module):
    def __init__(self, config: Any, processor: Any) -> None:
        # transformers takes seconds to import its first network, which the other stages are spared.
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

        super().__init__()
        self.vision_model = Idefics3VisionTransformer(config.vision_config)
        self.connector = Idefics3Connector(config)
        self.scale, self.mean, self.std = processor.rescale_factor, processor.image_mean, processor.image_std

    def forward(self, tiles: list[Tensor]) -> list[Tensor]:
        from torchvision.transforms.v2.functional import normalize

        pixels = normalize(torch.stack(tiles) * self.scale, list(self.mean), list(self.std), inplace=True)
        hidden = self.vision_model(pixels.to(self.vision_model.dtype)).last_hidden_state
        return list(self.connector(hidden))


class Idefics3(VisionFamily):
    """A medium's grid is its rows and columns of tiles, after which comes an overview. (0, 0) is the overview alone."""

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(self.folder, trust_remote_code=False)

    @property
    def dialect(self) -> Dialect | None:
        return DOCTAGS if "<doctag>" in self.vocabulary.added else None

    @property
    def tile_tokens(self) -> int:
        vision: PreTrainedConfig = self.config.vision_config
        return int(vision.image_size // vision.patch_size // self.config.scale_factor) ** 2

    def load_preprocessing(self) -> None:
        _ = self.template, self.processor

    def prepare(self, key: str, image: Image, detail: Detail) -> Prepared:
        options: dict[str, Any] = {"size": {"longest_edge": self._longest_edge(image.width, image.height, detail)}}
        if detail == "low":
            options["do_image_splitting"] = False
        out = self.processor(
            [[image]], do_rescale=False, do_normalize=False, do_pad=False, return_row_col_info=True, **options
        )
        tiles = [np.ascontiguousarray(tile) for tile in out["pixel_values"][0]]
        grid = int(out["rows"][0][0]), int(out["cols"][0][0])
        return MediaInfo(key, grid, len(tiles) * self.tile_tokens), tiles

    def image_tokens(self, width: int, height: int, detail: Detail) -> int:
        """The processor's own `get_number_of_image_patches` rounds otherwise than its resizing does."""
        from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

        if detail == "low" or not self.processor.do_image_splitting:
            return self.tile_tokens
        no_pixels = torch.empty(0, height, width)
        short, long = sorted(get_resize_output_image_size(no_pixels, self._longest_edge(width, height, detail)))
        side = self.processor.max_image_size["longest_edge"]
        along = math.ceil(long / side)
        across = math.ceil(int(along * side / (long / short)) / side)
        tiles = along * across
        return (1 if tiles == 1 else tiles + 1) * self.tile_tokens

    def _longest_edge(self, width: int, height: int, detail: Detail) -> int:
        """The checkpoint has no minimum size, so `auto` does not enlarge a small image."""
        longest: int = self.processor.size["longest_edge"]
        return min(longest, max(width, height)) if detail == "auto" else longest

    @property
    def markers(self) -> list[str]:
        return [IMAGE]

    @property
    def pad_ids(self) -> list[int]:
        return [self.config.image_token_id]

    def count_rows(self, media_info: MediaInfo) -> int:
        return (math.prod(media_info.grid) + 1) * self.tile_tokens

    def page_prompt(self, media_info: MediaInfo) -> Prompt:
        return self.prompt([Message("user", (media_info, INSTRUCTION))], ChatOptions())

    def placeholder(self, media_info: MediaInfo) -> str:
        rows, columns = media_info.grid
        tile = IMAGE * self.tile_tokens
        lines = [
            "".join(f"{FENCE}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
            for row in range(1, rows + 1)
        ]
        return "".join(lines) + ("\n" if rows else "") + f"{FENCE}{OVERVIEW}{tile}{FENCE}"

    def build_encoder(self) -> nn.Module:
        return Tower(self.config, self.processor)

    def encoder_tensor(self, name: str) -> str:
        return f"model.{name}"

    def decoder_tensor(self, name: str) -> str:
        return name if name.startswith("lm_head.") else f"model.text_model.{name}"
