"""The checkpoint's own processor, run on one image at a time, so that each image is cached and encoded by itself."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoProcessor, PreTrainedConfig

from triptych.errors import BadRequest, LoadError
from triptych.models.generic.model import build_without_weights, read_config
from triptych.models.generic.probe import mrope_positions, position_axes, probe_attention
from triptych.models.multimodal import PlaceholderProcessor, Prepared, check_aspect_ratio, media_of
from triptych.models.processor import TOKENIZER_OPTIONS, Processor
from triptych.runtime.attention import AttentionSpec
from triptych.types import ChatOptions, MediaInfo, Message, Prompt, Sizing

# A piece's field for the first row, and the row after the last, that the encoder returns of a placeholder.
ROWS = "triptych_rows"
PROBE_SIZE = (112, 84)
_LOW_DETAIL_PIXELS = 512 * 512


class TransformersProcessor(Processor):
    def read_config(self) -> PreTrainedConfig:
        return read_config(self.folder)

    @cached_property
    def skeleton(self) -> Any:
        """The model without weights, which can still say how it attends and where its tokens' positions are."""
        return build_without_weights(self.config)

    @cached_property
    def attention_specs(self) -> list[AttentionSpec]:
        return probe_attention(self.skeleton, self.context, self.model.has_encoder)


class TransformersImageProcessor(TransformersProcessor, PlaceholderProcessor):
    """An image's embeddings cover its placeholder from the first control token to the last, with any text between."""

    @cached_property
    def hf_processor(self) -> Any:
        processor = AutoProcessor.from_pretrained(self.folder, **TOKENIZER_OPTIONS)
        if not hasattr(processor, "image_processor"):
            raise LoadError("the checkpoint has no processor for images")
        return processor

    @cached_property
    def tokenizer(self) -> Any:
        """Some processors add their image tokens to the tokenizer."""
        return self.hf_processor.tokenizer

    @cached_property
    def markers(self) -> Sequence[str]:
        marker = getattr(self.hf_processor, "image_placeholder_token", getattr(self.hf_processor, "image_token", None))
        if not marker:
            raise LoadError("its processor has no image token")
        return [str(marker)]

    @cached_property
    def pad_ids(self) -> Sequence[int]:
        token_id = getattr(self.config, "image_token_id", None)
        return self.hf_processor.image_token_ids if token_id is None else [token_id]

    @property
    def reserved_texts(self) -> Sequence[str]:
        """A marker need not be a token at all, and a tokenizer need not flag its image tokens as special."""
        return [*self.markers, *filter(None, self.tokenizer.convert_ids_to_tokens(list(self.pad_ids)))]

    def placeholder(self, media_info: MediaInfo) -> str:
        return media_info.placeholder

    def load_preprocessing(self) -> None:
        """Checks that a prompt built an image at a time is the one that the processor builds all at once."""
        image = Image.new("RGB", PROBE_SIZE)
        media_info, _ = self._prepare("probe", image)
        messages = [Message("user", (media_info, "Describe it."))]
        ours = self.prompt(messages, ChatOptions()).token_ids
        theirs = self._process(image, self.render(messages, ChatOptions()))["input_ids"][0].tolist()
        # Ours may also begin with the tokenizer's special tokens.
        if ours[-len(theirs) :] != theirs:
            raise LoadError("its processor changes the prompt around the images' placeholders")

    def image_tokens(self, width: int, height: int, detail: Sizing) -> int:
        """This is only a lower bound: transformers has no public way to count an image's tokens from its size."""
        check_aspect_ratio(height, width)
        return 1

    def resized_size(self, width: int, height: int, detail: Sizing) -> tuple[int, int]:
        """This is the size that the model's own processor is given."""
        # A processor that scales the shorter side up, as CLIP's does, would take gigabytes for a thin strip.
        check_aspect_ratio(height, width)
        area = width * height
        min_pixels, max_pixels = self.configured_pixels(detail).replacing(area, area)
        if detail == "low":
            max_pixels = min(max_pixels, _LOW_DETAIL_PIXELS)
        scale = math.sqrt(min(max(area, min_pixels), max_pixels) / area)
        return max(round(width * scale), 1), max(round(height * scale), 1)

    def prepare(self, key: str, image: Image.Image, detail: Sizing) -> Prepared:
        size = self.resized_size(image.width, image.height, detail)
        if size != image.size:
            image = image.resize(size, Image.Resampling.BICUBIC)
        try:
            return self._prepare(key, image)
        except (ValueError, ZeroDivisionError) as error:
            size_text = f"{image.width} x {image.height}"
            raise BadRequest(
                f"the model's processor cannot take it at {size_text}: {error}", "invalid_image"
            ) from error

    def _process(self, image: Image.Image, text: str | None = None, **options: Any) -> Any:
        """Without `text`, the prompt is the image alone."""
        if self._has_mrope:
            options["return_mm_token_type_ids"] = True
        texts = [text or self._image_text]
        return self.hf_processor(text=texts, images=[image], add_special_tokens=False, return_tensors="pt", **options)

    @cached_property
    def _image_text(self) -> str:
        """The image's token. A processor such as HunyuanOCR's also insists on what its template puts around that."""
        marker = self.markers[0]
        try:
            self._process(Image.new("RGB", PROBE_SIZE), marker)
        except ValueError:
            return self.render([Message("user", (MediaInfo("probe", (), 0, placeholder=marker),))], ChatOptions())
        return marker

    def _prepare(self, key: str, image: Image.Image) -> Prepared:
        output = self._process(image, return_text_replacement_offsets=True)
        token_ids = output["input_ids"][0].tolist()
        offsets = output.pop("text_replacement_offsets", None)
        placeholder = offsets[0][0]["replacement"] if offsets and offsets[0] else self.tokenizer.decode(token_ids)
        control = self._control_indices(token_ids, placeholder)
        arrays = {name: value.numpy() for name, value in output.items() if isinstance(value, torch.Tensor)}
        arrays[ROWS] = np.array([[control.start, control.stop]])
        fields = [(name, array.dtype, array.shape) for name, array in arrays.items()]
        piece = np.array([tuple(arrays.values())], fields)
        grid = tuple(arrays["image_grid_thw"].ravel().tolist()) if "image_grid_thw" in arrays else ()
        return MediaInfo(key, grid, len(control), placeholder=placeholder), [piece]

    def _control_indices(self, token_ids: list[int], placeholder: str) -> range:
        """Where the placeholder's core is among the tokens that the processor made of it."""
        core = self._core(placeholder)
        start = self._pad_indices(token_ids)[0] - self._pad_indices(core)[0]
        return range(start, start + len(core))

    def _core(self, placeholder: str) -> list[int]:
        """Text at a placeholder's ends, such as Gemma 3's newlines, may merge with the prompt's own into one token."""
        token_ids = self.tokenizer.backend_tokenizer.encode(placeholder, add_special_tokens=False).ids
        control = np.flatnonzero(np.isin(token_ids, self._control_ids))
        return token_ids[control[0] : control[-1] + 1]

    @cached_property
    def _control_ids(self) -> list[int]:
        added = self.tokenizer.added_tokens_decoder
        return [*self.pad_ids, *(token_id for token_id, token in added.items() if token.content.strip())]

    def _pad_indices(self, token_ids: list[int]) -> np.ndarray:
        indices = np.flatnonzero(np.isin(token_ids, self.pad_ids))
        if not len(indices):
            raise LoadError("its processor does not put image tokens in the prompt")
        return indices

    def media_indices(self, token_ids: list[int], media: list[MediaInfo]) -> list[np.ndarray]:
        indices = []
        end = 0
        for media_info in media:
            found = self._control_indices(token_ids[end:], media_info.placeholder)
            indices.append(np.arange(found.start, found.stop) + end)
            end += found.stop
        return indices

    def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        prompt = super().prompt(messages, options)
        if not prompt.media:
            return prompt
        is_image = np.isin(prompt.token_ids, self._image_type_ids)
        if self._has_mrope:
            grids = torch.tensor([size for info in media_of(messages) for size in info.grid]).view(-1, 3)
            token_types = torch.from_numpy(is_image).long()
            positions = mrope_positions(self.skeleton, torch.tensor(prompt.token_ids), token_types, grids)
            prompt = replace(prompt, positions=positions.long().numpy())
        if any(spec.bidirectional for spec in self.attention_specs):
            edges = np.flatnonzero(np.diff(is_image, prepend=False, append=False)).reshape(-1, 2)
            prompt = replace(prompt, bidirectional_spans=tuple(range(*run) for run in edges.tolist()))
        return prompt

    @cached_property
    def _image_type_ids(self) -> list[int]:
        """The tokens that the processor marks as an image's, which may include its row separators."""
        output = self._process(Image.new("RGB", PROBE_SIZE), return_mm_token_type_ids=True)
        token_types = output.get("mm_token_type_ids", output.get("token_type_ids"))
        marked = [] if token_types is None else output["input_ids"][token_types == 1].unique().tolist()
        return [*self.pad_ids, *marked]

    @cached_property
    def _has_mrope(self) -> bool:
        return position_axes(self.skeleton) > 1
