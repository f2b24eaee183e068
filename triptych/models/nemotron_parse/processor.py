"""Nemotron 3.5 Parse's processor. A whole page is one piece, and its embeddings are the decoder's prefix."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from triptych.errors import BadRequest, LoadError
from triptych.models.multimodal import Prepared, SupportsPages
from triptych.models.nemotron_parse.output import NEMOTRON, TASK
from triptych.models.registry import PREFIX_MBART
from triptych.runtime.checkpoints.config import ConfigDict
from triptych.runtime.checkpoints.source import read_json
from triptych.text.dialect import Dialect
from triptych.text.template import ChatTemplate
from triptych.types import MediaInfo, MediaSpan, Prompt, Sizing

# The config names its vision model as timm does. The values are its width, layers, heads and MLP width.
_VISION_MODELS = {
    "vit_small_patch16_224": (384, 12, 6, 1536),
    "vit_base_patch16_224": (768, 12, 12, 3072),
    "vit_large_patch16_224": (1024, 24, 16, 4096),
    "vit_huge_patch16_224": (1280, 32, 16, 5120),
    "vit_so400m_patch16_224": (1152, 27, 16, 4304),
}
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


# The neck merges this many patches of a row into one token.
MERGE = 4


@dataclass(frozen=True)
class RadioConfig:
    width: int
    layers: int
    heads: int
    mlp_width: int
    patch: int
    table_side: int  # The learned position embeddings cover a square of patches with this side.
    prefix_tokens: int
    summary_tokens: tuple[int, ...]
    out_width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """A page's rows and columns of patches, once it is padded."""
        return -(-height // self.patch), -(-width // (self.patch * MERGE)) * MERGE


class NemotronParseProcessor(SupportsPages):
    """A page's `MediaInfo.grid` is its rows and columns of tokens. One summary token follows them."""

    unused_settings = ("chat_template", "min_pixels", "max_pixels", "jpeg_decoding")

    @property
    def dialect(self) -> Dialect:
        return NEMOTRON

    def read_config(self) -> PreTrainedConfig:
        """Gives the decoder's sizes Llama's names. The checkpoint's own config class is code, which is not run."""
        top = ConfigDict(self.model.checkpoint.config)
        top.require("image_size")
        decoder = top["decoder"]
        if not (decoder.get("causal_vision_prefix") and top.get("navit_packing")) or decoder["add_cross_attention"]:
            raise LoadError("Parse needs causal_vision_prefix and navit_packing on, and add_cross_attention off")
        if decoder["activation_function"] != "gelu":
            raise LoadError(f"activation_function '{decoder['activation_function']}' is not supported; gelu is")
        width = decoder["d_model"]
        heads = decoder["decoder_attention_heads"]
        sizes = dict(
            vocab_size=decoder["vocab_size"],
            hidden_size=width,
            intermediate_size=decoder["decoder_ffn_dim"],
            num_hidden_layers=decoder["decoder_layers"],
            num_attention_heads=heads,
            num_key_value_heads=decoder.get("self_attention_kv_heads") or heads,
            head_dim=width // heads,
            max_position_embeddings=top["max_sequence_length"],
            embed_scale=width**0.5 if decoder["scale_embedding"] else 1.0,
            num_extra_heads=top.get("num_extra_heads", 0),
            tie_word_embeddings=bool(top.get("tie_word_embeddings") or decoder.get("tie_word_embeddings")),
            eos_token_id=top.get("eos_token_id"),
        )
        return PreTrainedConfig(**sizes)

    @cached_property
    def encoder_config(self) -> RadioConfig:
        encoder = ConfigDict(self.model.checkpoint.config)["encoder"]
        args = encoder["args"]
        patch = encoder["patch_size"]
        preprocessor = read_json(self.folder / "preprocessor_config.json")
        if args["model"] not in _VISION_MODELS:
            raise LoadError(f"the vision encoder '{args['model']}' is not supported; {', '.join(_VISION_MODELS)} are")
        teachers = args.get("teachers") or []
        classes = len({teacher["name"] for teacher in teachers}) if args.get("cls_token_per_teacher") else 1
        multiple = args.get("register_multiple")
        registers = args.get("cpe_num_registers") or 0
        if not registers and multiple:
            registers = multiple - classes % multiple
        return RadioConfig(
            *_VISION_MODELS[args["model"]],
            patch=patch,
            table_side=round(args.get("cpe_max_size", 2048) / patch),
            prefix_tokens=classes + registers,
            summary_tokens=tuple(i for i, t in enumerate(teachers) if t.get("use_summary", True)) or (0,),
            out_width=self.text_config.hidden_size,
            mean=tuple(preprocessor.get("image_mean", _CLIP_MEAN)),
            std=tuple(preprocessor.get("image_std", _CLIP_STD)),
        )

    @cached_property
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise LoadError(f"{self.folder} has no tokenizer.json")
        return PreTrainedTokenizerFast.from_pretrained(self.folder)

    @property
    def template(self) -> ChatTemplate:
        raise BadRequest("this model only parses pages. Send them to /v1/ocr.", "unsupported_model").at("model")

    @property
    def vllm_config(self) -> dict[str, Any]:
        plugin = {"model_type": "llama", "architectures": [PREFIX_MBART]}
        return self.text_config.to_dict() | self.vllm_quantization | plugin

    def load_preprocessing(self) -> None:
        _ = self.encoder_config

    def prepare(self, key: str, image: Image.Image, detail: Sizing) -> Prepared:
        """The piece is the resized page, without padding. The encoder pads it."""
        size = content_size(image.height, image.width, *self.model.checkpoint.config["image_size"])
        pixels = np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))
        rows, columns = self.encoder_config.grid(*size)
        tokens = self.image_tokens(image.width, image.height, detail)
        return MediaInfo(key, (rows, columns // MERGE), tokens), [pixels.transpose(2, 0, 1).copy()]

    def image_tokens(self, width: int, height: int, detail: Sizing) -> int:
        size = content_size(height, width, *self.model.checkpoint.config["image_size"])
        rows, columns = self.encoder_config.grid(*size)
        return rows * columns // MERGE + 1

    def page_prompt(self, media_info: MediaInfo) -> Prompt:
        task = self.vocabulary.backend.encode(TASK, add_special_tokens=False).ids
        return Prompt(
            [self.vocabulary.added["<pad>"]] * media_info.tokens + task,
            (MediaSpan(media_info.key, np.arange(media_info.tokens)),),
        )


def content_size(height: int, width: int, max_height: int, max_width: int) -> tuple[int, int]:
    """A page's height and width once it is shrunk to fit, first by height and then by width. It is not enlarged."""
    ratio = width / height
    if height > max_height:
        height, width = max_height, int(max_height * ratio)
    if width > max_width:
        height, width = int(max_width / ratio), max_width
    return max(height, 1), max(width, 1)
