"""Keye-VL Preview and 1.5: our own SigLIP tower at each medium's own resolution, before a Qwen3 decoder."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image
from transformers import PreTrainedConfig, Qwen3Config

from triptych.errors import LoadError
from triptych.media.video import Video
from triptych.models.frame_sampling import evenly_spaced
from triptych.models.keye import frames as keye_frames
from triptych.models.keye.frames import AREA, MOST_TOKENS, SIDE, fit, scaled
from triptych.models.llama.decoder import Traits
from triptych.models.mrope.processor import MRopeProcessor, pixel_bounds
from triptych.models.multimodal import Prepared
from triptych.models.processor import reading_config
from triptych.runtime.checkpoints.config import ConfigDict
from triptych.runtime.checkpoints.source import read_json
from triptych.text.mrope import MRopeRule
from triptych.types import ClipInfo, ClipOptions, Detail, MediaInfo, VideoStep

_FPS = 2.0
_PREVIEW_LEAST_TOKENS, _PREVIEW_FRAMES = 128, (4, 768)
_NOT_QWEN3S = "text_config", "vision_config", "model_type", "auto_map", "rope_scaling", "rope_theta"
_DECODER_SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
_DECODER_SIZES += ["num_key_value_heads"]
_PIXELS: dict[str, Any] = {"min_pixels": 4 * AREA, "max_pixels": 1280 * AREA, "resample": Image.Resampling.BICUBIC}
_PIXELS |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_FRAME, _FAST_START, _FAST_END = "<|frame|>", "<|fast_start|>", "<|fast_end|>"


# The projector merges a square of patches with this side into one token.
MERGE = 2


@dataclass(frozen=True)
class KeyeConfig:
    width: int
    layers: int
    heads: int
    mlp_width: int
    patch: int
    table_side: int  # of the learned positions, in patches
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
        """As a Qwen3 config. The checkpoint's own config class is code, which is not run."""
        top = self.model.checkpoint.config
        given: Any = {"image_token_id": 151655, "video_token_id": 151656, **(top.get("text_config") or {}), **top}
        rope = {"rope_theta": given.get("rope_theta", 1e6)} | (
            given.get("rope_parameters") or given.get("rope_scaling") or {}
        )
        kind = rope.pop("type", "default")
        rope["rope_type"] = rope.get("rope_type", kind).replace("mrope", "default")
        keys: dict[str, Any] = {key: value for key, value in given.items() if key not in _NOT_QWEN3S}
        keys |= {"rope_parameters": rope, "ignore_keys_at_rope_validation": {"mrope_section"}}
        # Qwen3Config would give a missing size its own default, which is not Keye's.
        ConfigDict(given).require(*_DECODER_SIZES)
        with reading_config():
            return Qwen3Config(**keys)

    @cached_property
    def pixels(self) -> dict[str, Any]:
        given = read_json(self.folder / "preprocessor_config.json")
        return _PIXELS | {key: value for key, value in given.items() if value is not None}

    @cached_property
    def encoder_config(self) -> KeyeConfig:
        vision = ConfigDict(self.model.checkpoint.config)["vision_config"]
        if vision["patch_size"] * MERGE != SIDE or vision.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
            raise LoadError("Keye's tower needs a patch_size of 14, and the hidden_act gelu_pytorch_tanh")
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
            mean=tuple(self.pixels["image_mean"]),
            std=tuple(self.pixels["image_std"]),
        )

    def load_preprocessing(self) -> None:
        _ = self.template, self.encoder_config

    def prepare(self, key: str, image: Image.Image, detail: Detail) -> Prepared:
        height, width = self._resized(image.width, image.height, detail)
        piece = np.asarray(image.resize((width, height), self.pixels["resample"])).transpose(2, 0, 1)[None].copy()
        return MediaInfo(key, (height // SIDE, width // SIDE), height * width // AREA), [piece]

    def image_tokens(self, width: int, height: int, detail: Detail) -> int:
        height, width = self._resized(width, height, detail)
        return height * width // AREA

    def _resized(self, width: int, height: int, detail: Detail) -> tuple[int, int]:
        """The height and width at which the vision encoder sees an image."""
        bounds = pixel_bounds(self.pixels["min_pixels"], self.pixels["max_pixels"], detail, AREA)
        return fit((height, width), *bounds)

    def _video(self, key: str, video: Video, steps: list[VideoStep]) -> MediaInfo:
        clip = ClipInfo(tuple(steps), video.seconds / len(steps), video.seconds)
        return MediaInfo(key, (), sum(step.rows * step.columns for step in steps), clip=clip)


class KeyePreviewProcessor(KeyeProcessor):
    """A video is one piece, because its frames attend to each other."""

    norm_after_merge = False

    @property
    def rule(self) -> MRopeRule:
        per_second = self.model.checkpoint.config["vision_config"].get("tokens_per_second", 2)
        return MRopeRule(block_per_step=self.model.settings.video_positions == "vllm", per_second=per_second)

    def prepare_video(self, key: str, video: Video, options: ClipOptions, detail: Detail) -> Prepared:
        count = int(min(np.clip(video.seconds * (options.fps or _FPS), *_PREVIEW_FRAMES), video.count)) // 2 * 2
        count = min(max(count, 1), self.max_frames(video, options, _PREVIEW_LEAST_TOKENS))
        least, most = pixel_bounds(_PREVIEW_LEAST_TOKENS * AREA, MOST_TOKENS * AREA, detail, AREA)
        most, steps, piece = min(most, self.frame_token_budget(options, count) // count * AREA), [], np.empty(0)
        for index, (seconds, pixels) in enumerate(video.frames(evenly_spaced(0, video.count - 1, count))):
            size = fit(pixels.shape, min(least, most), most)
            piece = piece if index else np.empty((count, 3, *size), np.uint8)
            piece[index] = scaled(pixels, size, "bicubic")[0].numpy()
            steps.append(VideoStep(size[0] // SIDE, size[1] // SIDE, seconds))
        return self._video(key, video, steps), [piece]


class Keye15Processor(KeyeProcessor):
    """Each frame is a piece. One that is much like the last slow frame is fast, and gets fewer tokens."""

    norm_after_merge = True
    rule = MRopeRule(block_per_step=True)

    def prepare_video(self, key: str, video: Video, options: ClipOptions, detail: Detail) -> Prepared:
        """Sizes depend on how many frames are fast. So that none is held at full size, they are decoded twice."""
        count = int(video.seconds * min(options.fps or _FPS, video.rate) + 1e-6)
        indices = evenly_spaced(
            0, video.count - 1, min(max(count, 1), self.max_frames(video, options, keye_frames.LEAST_TOKENS))
        )
        fast = keye_frames.fast_frames(frame.pixels for frame in video.frames(indices))
        budget, most = (
            self.frame_token_budget(options, len(fast)),
            keye_frames.LEAST_TOKENS if detail == "low" else MOST_TOKENS,
        )
        steps, pieces = [], []
        for is_fast, (seconds, pixels) in zip(fast, video.frames(indices), strict=True):
            size = keye_frames.slow_and_fast_sizes(pixels.shape, fast, budget, most)[is_fast]
            pieces.append(scaled(pixels, size, "bilinear").contiguous().numpy())
            steps.append(VideoStep(size[0] // SIDE, size[1] // SIDE, seconds, is_fast))
        return self._video(key, video, steps), pieces

    def clip_placeholder(self, clip: ClipInfo) -> str:
        pad = self.token_text(self.config.video_token_id)
        return "".join(
            f"{_FRAME}{s.seconds:.1f}{_FAST_START * s.fast}{pad * (s.rows * s.columns)}{_FAST_END * s.fast}"
            for s in clip.steps
        )
