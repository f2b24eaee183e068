"""The part that every family has. It reads a checkpoint's small files, and turns messages into a prompt."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from triptych.errors import LoadError
from triptych.models.model import Model
from triptych.runtime.checkpoints.config import quantization_config
from triptych.runtime.checkpoints.source import read_json
from triptych.text.dialect import Dialect
from triptych.text.standin import standin_tokenizer
from triptych.text.template import ChatTemplate
from triptych.text.vocabulary import Vocabulary
from triptych.types import ChatOptions, Message, Prompt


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

    def __init__(self, model: Model) -> None:
        self.model = model
        self.folder = model.checkpoint.folder()
        self.config = self.read_config()
        self.text_config: PreTrainedConfig = self.config.get_text_config()
        if not hasattr(self.text_config, "max_position_embeddings"):
            raise LoadError("config.json lacks the key 'max_position_embeddings'")
        self.context: int = self.text_config.max_position_embeddings

    def read_config(self) -> PreTrainedConfig:
        with reading_config():
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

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
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        if self.model.has_random_weights and not self.model.has_encoder:
            return standin_tokenizer(self.text_config.vocab_size)
        raise LoadError(f"{self.folder} has no tokenizer.json")

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.tokenizer.chat_template, self.context)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        eos = self.generation.get("eos_token_id")
        return Vocabulary(self.tokenizer, self.text_config.vocab_size, eos if isinstance(eos, list) else [eos])

    @cached_property
    def generation(self) -> dict[str, Any]:
        """The checkpoint's generation config, which has its defaults for sampling."""
        path = self.folder / "generation_config.json"
        return read_json(path) if path.exists() else {"eos_token_id": self.text_config.eos_token_id}

    def load_preprocessing(self) -> None:
        """Reads now what the media stage needs, so that a broken file fails the load and not a request."""
        _ = self.template

    def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        return Prompt(self.template.encode(self.render(messages, options)))

    def render(self, messages: list[Message], options: ChatOptions) -> str:
        """Applies the chat template."""
        user_indices = [index for index, message in enumerate(messages) if message.role == "user"]
        if user_indices and options.thinking is not None and self.thinking_suffixes:
            last = user_indices[-1]
            parts = (*messages[last].parts, self.thinking_suffixes[options.thinking])
            messages = messages.copy()
            messages[last] = replace(messages[last], parts=parts)
        return self.template.render(messages, options.tools, options.thinking)
