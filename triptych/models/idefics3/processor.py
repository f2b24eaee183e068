"""Idefics3's processor, which cuts an image into square tiles and adds an overview of the whole."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from transformers import PreTrainedConfig

from triptych.models.idefics3.doctags import DOCTAGS, FORMULA_INSTRUCTION, INSTRUCTION
from triptych.models.multimodal import PlaceholderProcessor, Prepared, SupportsPages
from triptych.text.dialect import Dialect
from triptych.types import ChatOptions, MediaInfo, Message, Prompt, Sizing

IMAGE = "<image>"
_BOUNDARY = "<fake_token_around_image>"
_OVERVIEW = "<global-img>"


class Idefics3Processor(PlaceholderProcessor, SupportsPages):
    """An image's `MediaInfo.grid` is its rows and columns of tiles. With (0, 0), it has only the overview."""

    @cached_property
    def image_processor(self) -> Any:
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
        _ = self.template, self.image_processor

    def prepare(self, key: str, image: Image, detail: Sizing) -> Prepared:
        options: dict[str, Any] = {"size": {"longest_edge": self._longest_edge(image.width, image.height, detail)}}
        if detail == "low":
            options["do_image_splitting"] = False
        output = self.image_processor(
            [[image]], do_rescale=False, do_normalize=False, do_pad=False, return_row_col_info=True, **options
        )
        tiles = [np.ascontiguousarray(tile) for tile in output["pixel_values"][0]]
        grid = int(output["rows"][0][0]), int(output["cols"][0][0])
        return MediaInfo(key, grid, len(tiles) * self.tile_tokens), tiles

    def image_tokens(self, width: int, height: int, detail: Sizing) -> int:
        if detail == "low" or not self.image_processor.do_image_splitting:
            return self.tile_tokens
        tiles = self._count_tiles(width, height, self._longest_edge(width, height, detail))
        return (1 if tiles == 1 else tiles + 1) * self.tile_tokens

    def resized_size(self, width: int, height: int, detail: Sizing) -> tuple[int, int]:
        """With tiles, this is the size before the image is stretched to fill them."""
        if detail == "low" or not self.image_processor.do_image_splitting:
            return self._tile_side, self._tile_side
        return _fit_longest_edge(width, height, self._longest_edge(width, height, detail))

    def _count_tiles(self, width: int, height: int, longest_edge: int) -> int:
        """transformers' `get_number_of_image_patches` is not used, because it rounds differently from the resizing."""
        short, long = sorted(_fit_longest_edge(width, height, longest_edge))
        long_tiles = math.ceil(long / self._tile_side)
        short_tiles = math.ceil(int(long_tiles * self._tile_side / (long / short)) / self._tile_side)
        return long_tiles * short_tiles

    @property
    def _tile_side(self) -> int:
        return int(self.image_processor.max_image_size["longest_edge"])

    def _longest_edge(self, width: int, height: int, detail: Sizing) -> int:
        """The checkpoint has no minimum size, so `auto` does not enlarge a small image.

        `min_pixels` and `max_pixels` bound the area of the tiles, without the overview. The checkpoint's own size stays
        the upper limit, because its tokenizer names only so many rows and columns.
        """
        longest: int = self.image_processor.size["longest_edge"]
        bounds = self.configured_pixels(detail)
        edge = min(longest, max(width, height)) if bounds.detail == "auto" else longest
        side = self._tile_side
        min_pixels = bounds.min_pixels
        max_pixels = bounds.max_pixels
        while min_pixels and edge < longest and self._count_tiles(width, height, edge) * side**2 < min_pixels:
            edge = min((edge // side + 1) * side, longest)
        while max_pixels and edge > side and self._count_tiles(width, height, edge) * side**2 > max_pixels:
            edge = (edge - 1) // side * side
        return edge

    @property
    def markers(self) -> list[str]:
        return [IMAGE]

    @property
    def pad_ids(self) -> list[int]:
        return [self.config.image_token_id]

    def page_prompt(self, media_info: MediaInfo) -> Prompt:
        crop = media_info.page.crop if media_info.page else None
        instruction = FORMULA_INSTRUCTION if crop and crop.kind == "formula" else INSTRUCTION
        return self.prompt([Message("user", (media_info, instruction))], ChatOptions())

    def placeholder(self, media_info: MediaInfo) -> str:
        rows, columns = media_info.grid
        tile = IMAGE * self.tile_tokens
        lines = [
            "".join(f"{_BOUNDARY}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
            for row in range(1, rows + 1)
        ]
        return "".join(lines) + ("\n" if rows else "") + f"{_BOUNDARY}{_OVERVIEW}{tile}{_BOUNDARY}"


def _fit_longest_edge(width: int, height: int, longest_edge: int) -> tuple[int, int]:
    from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

    no_pixels = torch.empty(0, height, width)
    height, width = get_resize_output_image_size(no_pixels, longest_edge)
    return width, height
