"""What the M-RoPE families share: media at their own resolution, positions by one rule, and one vLLM plugin."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

from triptych.engines.vllm.plugin import MROPE_DECODER
from triptych.errors import BadRequest
from triptych.media.video import Video
from triptych.models.llama.decoder import Llama, Traits
from triptych.models.model import Model
from triptych.models.network import Network
from triptych.models.vision import VisionFamily, media_of
from triptych.text.mrope import MRopeRule, interleaving, positions
from triptych.types import ChatOptions, ClipInfo, ClipOptions, Detail, MediaInfo, Message, Prompt

_MOST_ASPECT, _LOW_TOKENS = 200, 64
# For the text that some families put around each time step.
_STEP_TEXT_TOKENS = 16
_DECODER_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "hidden_act", "max_position_embeddings", "rms_norm_eps", "rope_parameters",
)  # fmt: skip


class MRopeFamily(VisionFamily):
    """An image's grid is its rows and columns of tokens."""

    traits: Traits
    # Of the frequencies, by axis, unless the checkpoint has its own.
    sections: tuple[int, int, int] = (16, 24, 24)
    # The model type and the class that vLLM runs the decoder as.
    on_vllm: tuple[str, str]

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.text_config.rope_parameters.setdefault("mrope_section", list(self.sections))

    @property
    @abstractmethod
    def rule(self) -> MRopeRule: ...

    @property
    def like_vllm(self) -> bool:
        return self.model.settings.video_positions == "vllm"

    @property
    def pad_ids(self) -> list[int]:
        return [self.config.image_token_id, self.config.video_token_id]

    @property
    def markers(self) -> list[str]:
        return [self.spell(token) for token in self.pad_ids]

    def spell(self, token: int) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(token))

    def placeholder(self, media_info: MediaInfo) -> str:
        if media_info.clip:
            return self.clip_placeholder(media_info.clip)
        return self.spell(self.config.image_token_id) * media_info.tokens

    def clip_placeholder(self, clip: ClipInfo) -> str:
        return self.spell(self.config.video_token_id) * sum(step.rows * step.columns for step in clip.steps)

    def count_rows(self, media_info: MediaInfo) -> int:
        if not (clip := media_info.clip):
            return media_info.grid[0] * media_info.grid[1]
        if not self.rule.block_per_step and len({(step.rows, step.columns) for step in clip.steps}) > 1:
            raise BadRequest("this model needs all of a video's steps to have one size.", "invalid_value")
        return sum(step.rows * step.columns for step in clip.steps) + clip.sound_tokens

    def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        prompt, rule = super().prompt(messages, options), self.rule
        if not (media := list(zip(media_of(messages), prompt.media, strict=True))):
            return prompt
        placed = positions(len(prompt.token_ids), [(media_info, span.indices) for media_info, span in media], rule)
        # Where time can outrun the tokens, vLLM's table of angles covers four contexts. The answer may take one.
        if placed.max() >= 3 * self.context:
            raise BadRequest("The videos last longer than the model's positions reach.", "video_too_long", "messages")
        spans = (
            replace(span, order=interleaving(m.clip, rule)) if m.clip and m.clip.steps and m.clip.sound_tokens else span
            for m, span in media
        )
        return replace(prompt, media=tuple(spans), positions=placed)

    def most_frames(self, video: Video, options: ClipOptions, tokens_a_frame: int = _STEP_TEXT_TOKENS) -> int:
        """As many as the request allows, and as fit the context at their smallest."""
        fitting = max(self.video_tokens(options) // (tokens_a_frame + _STEP_TEXT_TOKENS), 1)
        return min(options.max_frames or video.recording.limits.max_video_frames, fitting)

    def picture_tokens(self, options: ClipOptions, steps: int, sound_tokens: int = 0) -> int:
        """What is left for the pictures of a video with that many steps."""
        return max(self.video_tokens(options) - sound_tokens - steps * _STEP_TEXT_TOKENS, steps)

    def build_decoder(self) -> Network:
        return Llama(self.text_config, self.traits)

    @property
    def vllm_config(self) -> dict[str, Any]:
        text, (model_type, decoder) = self.text_config, self.on_vllm
        config = {key: getattr(text, key) for key in _DECODER_KEYS}
        # vLLM's GLM would otherwise turn half of a head.
        rope = {"partial_rotary_factor": 1.0} if self.traits.adjacent_pairs else {}
        config["rope_parameters"] = (
            rope | text.rope_parameters | {"mrope_interleaved": self.traits.layout == "interleaved"}
        )
        return (
            config
            | self.vllm_quantization
            | {
                "architectures": [MROPE_DECODER],
                "model_type": model_type,
                "decoder_class": decoder,
                "row_width": self.row_width,
                "head_dim": getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
                "attention_bias": self.traits.qkv_bias,
                "tie_word_embeddings": self.config.tie_word_embeddings,
                "dtype": str(self.config.dtype or "bfloat16").removeprefix("torch."),
                **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
            }
        )


def pixel_bounds(least: int, most: int, detail: Detail, token_pixels: int, frames: int = 1) -> tuple[int, int]:
    """The checkpoint's bounds on the area of that many frames. Only `low` changes them."""
    if detail == "low":
        # Many checkpoints' least is four tokens, in which nothing can be seen.
        return min(least, token_pixels), max(least, min(most // 4, _LOW_TOKENS * token_pixels * frames))
    return least, most


def check_aspect(height: int, width: int) -> None:
    if max(height, width) > _MOST_ASPECT * min(height, width):
        raise BadRequest(
            f"it is {width} x {height}, and this model's limit is one side {_MOST_ASPECT} times the other.",
            "invalid_image",
        )
