"""The part that every family has. It reads a checkpoint's small files, and turns messages into a prompt."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from triptych.errors import LoadError, invalid
from triptych.models.model import Model
from triptych.runtime.checkpoints.config import quantization_config
from triptych.runtime.checkpoints.source import read_json
from triptych.text.dialect import Dialect
from triptych.text.standin import standin_tokenizer
from triptych.text.template import PLAIN_TEMPLATE, ChatTemplate, template_stops
from triptych.text.vocabulary import Vocabulary
from triptych.types import ChatOptions, Message, Prompt

# The names that configs give the context's length.
_CONTEXT_KEYS = (
    "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length", "max_seq_length",
    "model_max_length", "max_target_positions",
)  # fmt: skip
# A model without position embeddings, such as BLOOM, states no length. vLLM assumes the same.
_DEFAULT_CONTEXT = 2048
# vLLM installs mistral-common. transformers would then prefer its tokenizer, which runs no Jinja chat template.
TOKENIZER_OPTIONS = {"trust_remote_code": False, "mistral_format": False}


@contextmanager
def reading_config() -> Iterator[None]:
    """Turns transformers' refusal of a config, which names the key at fault, into a `LoadError`."""
    try:
        yield
    except (KeyError, ValueError, StrictDataclassError) as error:
        raise LoadError(f"transformers cannot read config.json: {error}") from error


class Processor:
    """This class serves any text model as it is. A processor reads no weights."""

    # Whether the model puts its answer in tags that its chat template does not show. See `OutputFormat.wrapped`.
    wraps_answers = False
    # Where the template has no switch for thinking, the text after the user's last message that turns it on or off.
    thinking_suffixes: dict[bool, str] = {}
    # The model's settings that this family cannot honour, and so refuses.
    unused_settings: tuple[str, ...] = ("min_pixels", "max_pixels", "jpeg_decoding")

    def __init__(self, model: Model) -> None:
        if keys := [key for key in model.settings.changed if key in self.unused_settings]:
            raise LoadError(f"this model has no use for {', '.join(keys)}")
        self.model = model
        self.folder = model.checkpoint.folder()
        self.config = self.read_config()
        self.text_config: PreTrainedConfig = _text_config(self.config)
        lengths = (getattr(config, key, None) for config in (self.text_config, self.config) for key in _CONTEXT_KEYS)
        self.context: int = next((n for n in lengths if isinstance(n, int) and n > 0), _DEFAULT_CONTEXT)

    def read_config(self) -> PreTrainedConfig:
        with reading_config():
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @property
    def embedding_width(self) -> int:
        """In a model with DeepStack, each embedding is followed by the features of some of the encoder's layers."""
        deepstack = getattr(getattr(self.config, "vision_config", None), "deepstack_visual_indexes", None) or ()
        return int(self.text_config.hidden_size) * (1 + len(deepstack))

    @property
    def dialect(self) -> Dialect | None:
        """The format in which the model writes a parsed page, if it is a document parser."""
        return None

    @property
    def vllm_config(self) -> dict[str, Any] | None:
        """The config.json that vLLM gets in place of the checkpoint's, if the decoder runs on our vLLM plugin.

        It raises a `LoadError` if vLLM cannot run the decoder at all.
        """
        return None

    @property
    def vllm_quantization(self) -> dict[str, Any]:
        """The part of a `vllm_config` that keeps the checkpoint's quantisation."""
        settings = quantization_config(self.model.checkpoint.config)
        return {"quantization_config": settings} if settings else {}

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json"))

    @cached_property
    def tokenizer(self) -> Any:
        if self.has_tokenizer:
            return AutoTokenizer.from_pretrained(self.folder, **TOKENIZER_OPTIONS)
        if self.model.has_random_weights and not self.model.has_encoder:
            return standin_tokenizer(self.text_config.vocab_size)
        raise LoadError(f"{self.folder} has no tokenizer.json")

    @cached_property
    def template_source(self) -> Any:
        """The chat template's Jinja, or several by name. It is None if neither settings nor checkpoint have one."""
        return self.model.settings.chat_template or self.tokenizer.chat_template

    @cached_property
    def template(self) -> ChatTemplate:
        if self.template_source:
            return ChatTemplate(self.tokenizer, self.template_source, self.context)
        return ChatTemplate(self.tokenizer, PLAIN_TEMPLATE, self.context, add_special_tokens=True)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        stops = _token_ids(self.generation.get("eos_token_id"))
        if not stops:
            for config in (self.config, self.text_config):
                stops += _token_ids(getattr(config, "eos_token_id", None))
        if self.template_source:
            stops += template_stops(self.tokenizer, self.template_source)
        return Vocabulary(self.tokenizer, self.text_config.vocab_size, stops)

    @cached_property
    def generation(self) -> dict[str, Any]:
        """The checkpoint's generation config, which has its defaults for sampling."""
        path = self.folder / "generation_config.json"
        return read_json(path) if path.exists() else {}

    def load_preprocessing(self) -> None:
        """Reads now what the media stage needs, so that a broken file fails the load and not a request."""
        _ = self.template

    def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        token_ids = self.template.encode(self.render(messages, options))
        if not token_ids:
            raise invalid("messages", "they have no text, and this model's chat template adds none")
        return Prompt(token_ids)

    def render(self, messages: list[Message], options: ChatOptions) -> str:
        """Applies the chat template."""
        user_indices = [index for index, message in enumerate(messages) if message.role == "user"]
        thinking = options.thinking_switch
        if user_indices and thinking is not None and self.thinking_suffixes:
            last = user_indices[-1]
            parts = (*messages[last].parts, self.thinking_suffixes[thinking])
            messages = messages.copy()
            messages[last] = replace(messages[last], parts=parts)
        return self.template.render(messages, options.tools, thinking, options.reasoning_effort)


def _text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """The decoder's part of a composite config. transformers finds it only under its usual names."""
    text_config = config.get_text_config(decoder=True)
    if hasattr(text_config, "vocab_size"):
        return text_config
    for key in ("llm_config", "language_config", "thinker_config", "vlm_config"):
        if isinstance(part := getattr(config, key, None), PreTrainedConfig):
            return _text_config(part)
    return text_config


def _token_ids(value: int | list[int] | None) -> list[int]:
    if value is None:
        return []
    return [value] if isinstance(value, int) else list(value)
