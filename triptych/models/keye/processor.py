"""The processors of Keye-VL Preview and 1.5. Images keep their own resolution, and the decoder is Qwen3's."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image
from transformers import PreTrainedConfig, Qwen3Config

from triptych.errors import LoadError
from triptych.media.video import Video
from triptych.models.frame_sampling import evenly_spaced
from triptych.models.keye.frames import (
    MAX_FRAME_TOKENS,
    MIN_FRAME_TOKENS,
    TOKEN_AREA,
    TOKEN_SIDE,
    fast_frames,
    resize_frame,
    slow_and_fast_sizes,
    smart_resize,
)
from triptych.models.llama.decoder import Traits
from triptych.models.mrope.processor import MRopeProcessor, pixel_bounds
from triptych.models.multimodal import Prepared
from triptych.models.processor import reading_config
from triptych.runtime.checkpoints.config import ConfigDict
from triptych.runtime.checkpoints.source import read_json
from triptych.text.mrope import MRopeRule
from triptych.types import ClipInfo, ClipOptions, MediaInfo, PixelBounds, Sizing, VideoStep

_DEFAULT_FPS = 2.0
_PREVIEW_MIN_TOKENS = 128
_PREVIEW_FRAME_RANGE = (4, 768)
_NOT_QWEN3_KEYS = ("text_config", "vision_config", "model_type", "auto_map", "rope_scaling", "rope_theta")
_DECODER_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
)  # fmt: skip
_PREPROCESSOR_DEFAULTS: dict[str, Any] = {
    "min_pixels": 4 * TOKEN_AREA,
    "max_pixels": 1280 * TOKEN_AREA,
    "resample": Image.Resampling.BICUBIC,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
# The projector merges a square of patches with this side into one token.
MERGE = 2


@dataclass(frozen=True)
class KeyeConfig:
    width: int
    layers: int
    heads: int
    mlp_width: int
    patch: int
    table_side: int  # The learned position embeddings cover a square of patches with this side.
    eps: float
    out_width: int
    norm_after_merge: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]


class KeyeProcessor(MRopeProcessor):
    traits = Traits(qk_norm=True, layout="bands")
    vllm_model_type = "qwen3"
    vllm_decoder_class = "Qwen3ForCausalLM"
    wraps_answers = True
    thinking_suffixes = {True: "/think", False: "/no_think"}
    norm_after_merge: bool

    def read_config(self) -> PreTrainedConfig:
        """Reads it as a Qwen3 config, because the checkpoint's own config class is code, which is not run."""
        top = self.model.checkpoint.config
        given: Any = {"image_token_id": 151655, "video_token_id": 151656, **(top.get("text_config") or {}), **top}
        rope = {"rope_theta": given.get("rope_theta", 1e6)}
        rope |= given.get("rope_parameters") or given.get("rope_scaling") or {}
        legacy_type = rope.pop("type", "default")
        rope["rope_type"] = rope.get("rope_type", legacy_type).replace("mrope", "default")
        keys: dict[str, Any] = {key: value for key, value in given.items() if key not in _NOT_QWEN3_KEYS}
        keys |= {"rope_parameters": rope, "ignore_keys_at_rope_validation": {"mrope_section"}}
        # Qwen3Config would give a missing size its own default, which is not Keye's.
        ConfigDict(given).require(*_DECODER_SIZES)
        with reading_config():
            return Qwen3Config(**keys)

    @cached_property
    def preprocessor_config(self) -> dict[str, Any]:
        given = read_json(self.folder / "preprocessor_config.json")
        return _PREPROCESSOR_DEFAULTS | {key: value for key, value in given.items() if value is not None}

    @cached_property
    def encoder_config(self) -> KeyeConfig:
        vision = ConfigDict(self.model.checkpoint.config)["vision_config"]
        if (
            vision["patch_size"] * MERGE != TOKEN_SIDE
            or vision.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh"
        ):
            raise LoadError("Keye's vision encoder needs a patch_size of 14, and the hidden_act gelu_pytorch_tanh")
        return KeyeConfig(
            width=vision["hidden_size"],
            layers=vision["num_hidden_layers"],
            heads=vision["num_attention_heads"],
            mlp_width=vision["intermediate_size"],
            patch=vision["patch_size"],
            table_side=vision["image_size"] // vision["patch_size"],
            eps=vision.get("layer_norm_eps", 1e-6),
            out_width=self.text_config.hidden_size,
            norm_after_merge=self.norm_after_merge,
            mean=tuple(self.preprocessor_config["image_mean"]),
            std=tuple(self.preprocessor_config["image_std"]),
        )

    def load_preprocessing(self) -> None:
        _ = self.template, self.encoder_config

    def prepare(self, key: str, image: Image.Image, detail: Sizing) -> Prepared:
        width, height = self.resized_size(image.width, image.height, detail)
        resized = image.resize((width, height), self.preprocessor_config["resample"])
        piece = np.asarray(resized).transpose(2, 0, 1)[None].copy()
        return MediaInfo(key, (height // TOKEN_SIDE, width // TOKEN_SIDE), height * width // TOKEN_AREA), [piece]

    def image_tokens(self, width: int, height: int, detail: Sizing) -> int:
        width, height = self.resized_size(width, height, detail)
        return height * width // TOKEN_AREA

    def resized_size(self, width: int, height: int, detail: Sizing) -> tuple[int, int]:
        config = self.preprocessor_config
        bounds = self.image_bounds(config["min_pixels"], config["max_pixels"], detail, TOKEN_AREA)
        height, width = smart_resize((height, width), *bounds)
        return width, height

    def _video_info(self, key: str, video: Video, steps: list[VideoStep]) -> MediaInfo:
        clip = ClipInfo(tuple(steps), video.seconds / len(steps), video.seconds)
        return MediaInfo(key, (), sum(step.rows * step.columns for step in steps), clip=clip)


class KeyePreviewProcessor(KeyeProcessor):
    """A video is one piece, because its frames attend to each other."""

    norm_after_merge = False

    @property
    def rule(self) -> MRopeRule:
        per_second = self.model.checkpoint.config["vision_config"].get("tokens_per_second", 2)
        return MRopeRule(block_per_step=self.model.settings.video_positions == "vllm", per_second=per_second)

    def prepare_video(self, key: str, video: Video, options: ClipOptions, detail: Sizing) -> Prepared:
        wanted = np.clip(video.seconds * (options.fps or _DEFAULT_FPS), *_PREVIEW_FRAME_RANGE)
        even_count = int(min(wanted, video.count)) // 2 * 2
        count = min(max(even_count, 1), self.max_frames(video, options, _PREVIEW_MIN_TOKENS))
        min_pixels, max_pixels = pixel_bounds(
            _PREVIEW_MIN_TOKENS * TOKEN_AREA, MAX_FRAME_TOKENS * TOKEN_AREA, detail, TOKEN_AREA
        )
        max_pixels = min(max_pixels, self.frame_token_budget(options, count) // count * TOKEN_AREA)
        steps = []
        piece = np.empty(0)
        for index, (seconds, pixels) in enumerate(video.frames(evenly_spaced(0, video.count - 1, count))):
            size = smart_resize(pixels.shape, min(min_pixels, max_pixels), max_pixels)
            if index == 0:
                piece = np.empty((count, 3, *size), np.uint8)
            piece[index] = resize_frame(pixels, size, "bicubic")[0].numpy()
            steps.append(VideoStep(size[0] // TOKEN_SIDE, size[1] // TOKEN_SIDE, seconds))
        return self._video_info(key, video, steps), [piece]


class Keye15Processor(KeyeProcessor):
    """Each frame is a piece. A frame that barely differs from the last slow frame is "fast", and gets fewer tokens."""

    norm_after_merge = True
    rule = MRopeRule(block_per_step=True)

    def prepare_video(self, key: str, video: Video, options: ClipOptions, detail: Sizing) -> Prepared:
        """Sizes depend on how many frames are fast. Frames are decoded twice, so that none is kept at full size."""
        wanted = int(video.seconds * min(options.fps or _DEFAULT_FPS, video.rate) + 1e-6)
        count = min(max(wanted, 1), self.max_frames(video, options, MIN_FRAME_TOKENS))
        indices = evenly_spaced(0, video.count - 1, count)
        fast = fast_frames(frame.pixels for frame in video.frames(indices))
        budget = self.frame_token_budget(options, len(fast))
        max_tokens = MIN_FRAME_TOKENS if detail == "low" else MAX_FRAME_TOKENS
        if isinstance(detail, PixelBounds) and detail.max_pixels:
            max_tokens = min(max(detail.max_pixels // TOKEN_AREA, MIN_FRAME_TOKENS), max_tokens)
        steps = []
        pieces = []
        for is_fast, (seconds, pixels) in zip(fast, video.frames(indices), strict=True):
            slow_size, fast_size = slow_and_fast_sizes(pixels.shape, fast, budget, max_tokens)
            size = fast_size if is_fast else slow_size
            pieces.append(resize_frame(pixels, size, "bilinear").contiguous().numpy())
            steps.append(VideoStep(size[0] // TOKEN_SIDE, size[1] // TOKEN_SIDE, seconds, is_fast))
        return self._video_info(key, video, steps), pieces

    def clip_placeholder(self, clip: ClipInfo) -> str:
        pad = self.token_text(self.config.video_token_id)
        parts = []
        for step in clip.steps:
            pads = pad * (step.rows * step.columns)
            if step.fast:
                pads = f"<|fast_start|>{pads}<|fast_end|>"
            parts.append(f"<|frame|>{step.seconds:.1f}{pads}")
        return "".join(parts)
