"""Idefics3 and SmolVLM: square tiles through a SigLIP tower, then a Llama decoder."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import normalize
from transformers import AutoImageProcessor, PreTrainedConfig, ProcessorMixin
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from triptych.documents.dialect import Dialect
from triptych.documents.doctags import DOCTAGS, INSTRUCTION
from triptych.errors import BadRequest
from triptych.families.base import VisionFamily
from triptych.text.template import ChatTemplate
from triptych.types import Detail, MediaSpan, Medium, Message, Options, Prompt

IMAGE, FENCE, OVERVIEW = "<image>", "<fake_token_around_image>", "<global-img>"


class Tower(nn.Module):
    def __init__(self, config: Any, processor: Any) -> None:
        super().__init__()
        self.vision_model = Idefics3VisionTransformer(config.vision_config)
        self.connector = Idefics3Connector(config)
        self.scale, self.mean, self.std = processor.rescale_factor, processor.image_mean, processor.image_std

    def forward(self, tiles: list[Tensor]) -> list[Tensor]:
        pixels = normalize(torch.stack(tiles) * self.scale, list(self.mean), list(self.std), inplace=True)
        hidden = self.vision_model(pixels.to(self.vision_model.dtype)).last_hidden_state
        return list(self.connector(hidden))


class Idefics3(VisionFamily):
    """A medium's grid is its rows and columns of tiles, after which comes an overview. (0, 0) is the overview alone."""

    @cached_property
    def processor(self) -> Any:
        return AutoImageProcessor.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def template(self) -> ChatTemplate:
        files, _ = ProcessorMixin.get_processor_dict(self.folder)
        source = files.get("chat_template") or self.tokenizer.chat_template
        return ChatTemplate(self.tokenizer, source, self.context, takes_parts=True)

    @property
    def dialect(self) -> Dialect | None:
        return DOCTAGS if "<doctag>" in self.vocabulary.added else None

    @property
    def tile_tokens(self) -> int:
        vision: PreTrainedConfig = self.config.vision_config
        return int(vision.image_size // vision.patch_size // self.config.scale_factor) ** 2

    def load_preprocessing(self) -> None:
        _ = self.template, self.processor

    def prepare(self, key: str, image: Image, detail: Detail) -> tuple[Medium, list[np.ndarray]]:
        options: dict[str, Any] = {}
        if detail == "low":
            options["do_image_splitting"] = False
        elif detail == "auto":
            options["size"] = {"longest_edge": min(self.processor.size["longest_edge"], max(image.size))}
        out = self.processor(
            [[image]], do_rescale=False, do_normalize=False, do_pad=False, return_row_col_info=True, **options
        )
        tiles = [np.ascontiguousarray(tile) for tile in out["pixel_values"][0]]
        grid = int(out["rows"][0][0]), int(out["cols"][0][0])
        return Medium(key, grid, len(tiles) * self.tile_tokens), tiles

    def prompt(self, messages: list[Message], options: Options) -> Prompt:
        media = [part for message in messages for part in message.parts if isinstance(part, Medium)]
        text, *between = self.template.render(messages, options.tools, options.thinking).split(IMAGE)
        if len(between) != len(media):
            raise BadRequest(
                "The model's chat template has no place for an image in that role.", "invalid_value", "messages"
            )
        text += "".join(self._placeholder(medium) + after for medium, after in zip(media, between, strict=True))
        token_ids = self.template.encode(text)
        indices = np.flatnonzero(np.array(token_ids) == self.config.image_token_id)
        each = np.split(indices, np.cumsum([medium.tokens for medium in media], dtype=int))
        return Prompt(token_ids, tuple(MediaSpan(m.key, rows) for m, rows in zip(media, each[:-1], strict=True)))

    def page_prompt(self, medium: Medium) -> Prompt:
        return self.prompt([Message("user", (medium, INSTRUCTION))], Options())

    def _placeholder(self, medium: Medium) -> str:
        rows, columns = medium.grid
        tile = IMAGE * self.tile_tokens
        lines = [
            "".join(f"{FENCE}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
            for row in range(1, rows + 1)
        ]
        return "".join(lines) + ("\n" if rows else "") + f"{FENCE}{OVERVIEW}{tile}{FENCE}"

    def build_tower(self) -> nn.Module:
        return Tower(self.config, self.processor)

    def encoder_tensor(self, name: str) -> str:
        return f"model.{name}"

    def decoder_tensor(self, name: str) -> str:
        return name if name.startswith("lm_head.") else f"model.text_model.{name}"
