"""Turns texts, or a query with each document, into inputs that fit the model."""

import numpy as np
from tokenizers import normalizers
from transformers import AutoTokenizer, PreTrainedConfig

from triptych.embeddings.layout import Layout
from triptych.embeddings.types import EncoderInput
from triptych.errors import BadRequest, LoadError, invalid
from triptych.models.model import Model

# SigLIP pools its last position, and was trained with every text padded to one length.
_FIXED_LENGTH_TYPES = ("siglip", "siglip2")
# For a model that states no limit, such as one with relative positions.
_DEFAULT_MAX_TOKENS = 512
# transformers gives a tokenizer without a limit a huge one.
_NO_LIMIT = 10**9
# Prose has about 4. Only text that is nearly all spaces exceeds the larger figure, and it is cut there.
_USUAL_CHARACTERS_PER_TOKEN = 16
_MAX_CHARACTERS_PER_TOKEN = 64


class TextTokenizer:
    """Only one thread may call `encode`, because transformers changes the tokenizer's settings in each call."""

    def __init__(self, model: Model, layout: Layout, config: PreTrainedConfig) -> None:
        folder = model.checkpoint.folder()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=model.settings.trust_remote_code)
        except (OSError, ValueError, TypeError) as error:
            raise LoadError(f"cannot read the tokenizer in {folder}: {error}") from error
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise LoadError(f"{folder} has no tokenizer.json, or other vocabulary")
        self._layout = layout
        self._has_fixed_length = config.model_type in _FIXED_LENGTH_TYPES
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        limits: list[int] = [layout.max_tokens or self._tokenizer.model_max_length, positions]
        self.max_tokens = min((each for each in limits if 0 < each < _NO_LIMIT), default=_DEFAULT_MAX_TOKENS)
        self._max_characters = _MAX_CHARACTERS_PER_TOKEN * self.max_tokens
        self.pad_token_id: int = self._tokenizer.pad_token_id or 0
        if layout.lower_case:
            self._add_lower_casing()

    def encode(self, texts: list[str], prompt: str = "", query: str | None = None) -> list[EncoderInput]:
        """The prompt goes before the query if there is one, and otherwise before each text."""
        query_is_cut = False
        if query is None:
            texts = [prompt + text for text in texts]
            rows: list[str] | list[tuple[str, str]] = [self._shortened(text) for text in texts]
        else:
            query_is_cut = len(prompt + query) > self._max_characters
            query = self._shortened(prompt + query)
            rows = [(query, self._shortened(text)) for text in texts]
        prompt_tokens = self._count_prompt_tokens(prompt) if prompt and not self._layout.pools_prompt else 0
        whole = self._tokenizer(rows, verbose=False)
        inputs = []
        for index, row in enumerate(rows):
            features = {name: values[index] for name, values in whole.items()}
            truncated = len(features["input_ids"]) > self.max_tokens
            truncated |= query_is_cut or len(texts[index]) > self._max_characters
            if truncated:
                cut = self._tokenizer([row], truncation="longest_first", max_length=self.max_tokens)
                features = {name: values[0] for name, values in cut.items()}
            tokens = len(features["input_ids"])
            if self._has_fixed_length:
                features = dict(self._tokenizer.pad(features, padding="max_length", max_length=self.max_tokens))
            else:
                features["attention_mask"] = [1] * tokens
            arrays = {name: np.array(values, np.int64) for name, values in features.items()}
            inputs.append(EncoderInput(arrays, tokens, truncated, prompt_tokens))
        return inputs

    def check(self, text: EncoderInput, param: str, truncate: bool) -> None:
        if not text.length:
            raise invalid(param, "it has no tokens, and this model needs at least one")
        if text.truncated and not truncate:
            message = f"it is over the model's limit of {self.max_tokens} tokens. Shorten it, or allow truncate."
            raise BadRequest(message, "context_length_exceeded").at(param)

    def _shortened(self, text: str) -> str:
        """Drops what truncation is sure to drop, because tokenizing a megabyte takes about a second."""
        part = self._kept_end(text, _USUAL_CHARACTERS_PER_TOKEN * self.max_tokens)
        # The cut may change the tokens next to it, so many more are kept than are needed.
        if len(part) == len(text) or len(self._tokenizer.encode(part, verbose=False)) > 2 * self.max_tokens:
            return part
        return self._kept_end(text, self._max_characters)

    def _kept_end(self, text: str, size: int) -> str:
        return text[:size] if self._tokenizer.truncation_side == "right" else text[-size:]

    def _count_prompt_tokens(self, prompt: str) -> int:
        """A special token that opens the text counts as the prompt's. One that ends it does not."""
        ids = self._tokenizer.encode(prompt)
        return len(ids) - 1 if ids and ids[-1] in self._tokenizer.all_special_ids else len(ids)

    def _add_lower_casing(self) -> None:
        if not self._tokenizer.is_fast:
            raise LoadError("do_lower_case needs a tokenizer.json")
        backend = self._tokenizer.backend_tokenizer
        own = [backend.normalizer] if backend.normalizer is not None else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
