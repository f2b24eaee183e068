"""What a family says about its models. `Family` itself serves text-only Llama, Qwen2 and Qwen3."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from triptych.errors import LoadError
from triptych.models.llama.decoder import Llama
from triptych.models.model import Model
from triptych.models.network import Network
from triptych.runtime.checkpoints import weights
from triptych.runtime.checkpoints.allocate import allocate
from triptych.runtime.checkpoints.config import quantization_config
from triptych.runtime.checkpoints.source import read_json
from triptych.runtime.devices.device import Device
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


class Family:
    # A model whose template does not show how it reasons: see `OutputFormat.wrapped`.
    wraps_answers = False
    # Text after the user's last words that turns thinking on or off, where the template has no switch.
    thinking_suffixes: dict[bool, str] = {}

    def __init__(self, model: Model) -> None:
        self.model = model
        self.folder = model.checkpoint.folder()
        self.config = self.read_config()
        self.text_config: PreTrainedConfig = self.config.get_text_config()
        self.context: int = self.text_config.max_position_embeddings

    def read_config(self) -> PreTrainedConfig:
        with reading_config():
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @property
    def dialect(self) -> Dialect | None:
        """How the model parses pages, if it does."""
        return None

    @property
    def vllm_config(self) -> dict[str, Any] | None:
        """For a decoder that runs on our vLLM plugin, the config that takes the place of the checkpoint's.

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
        ends = self.generation.get("eos_token_id")
        return Vocabulary(self.tokenizer, self.text_config.vocab_size, ends if isinstance(ends, list) else [ends])

    @cached_property
    def generation(self) -> dict[str, Any]:
        """The checkpoint's own decoding defaults."""
        path = self.folder / "generation_config.json"
        return read_json(path) if path.exists() else {"eos_token_id": self.text_config.eos_token_id}

    def load_preprocessing(self) -> None:
        """Read now what the media stage needs, so that a broken file fails the load and not a request."""
        _ = self.template

    def prompt(self, messages: list[Message], options: ChatOptions) -> Prompt:
        return Prompt(self.template.encode(self.render(messages, options)))

    def render(self, messages: list[Message], options: ChatOptions) -> str:
        users = [index for index, message in enumerate(messages) if message.role == "user"]
        if users and options.thinking is not None and self.thinking_suffixes:
            last, messages = messages[users[-1]], messages.copy()
            messages[users[-1]] = replace(last, parts=(*last.parts, self.thinking_suffixes[options.thinking]))
        return self.template.render(messages, options.tools, options.thinking)

    def decoder_tensor(self, name: str) -> str:
        """The checkpoint's name for one of the decoder's tensors."""
        return name if name.startswith("lm_head.") else f"model.{name}"

    def is_encoder_tensor(self, name: str) -> bool:
        return self.model.registration.in_encoder(name)

    def is_unused(self, name: str) -> bool:
        """Some checkpoints store tensors that follow from their config, or that no stage runs."""
        return name.endswith("rotary_emb.inv_freq")

    def build_decoder(self) -> Network:
        return Llama(self.text_config)

    def load_decoder(self, device: Device) -> Network:
        tied = self.config.tie_word_embeddings

        def skip(name: str) -> bool:
            return self.is_encoder_tensor(name) or (tied and name == "lm_head.weight")

        decoder = allocate(self.build_decoder, device)
        if tied:
            decoder.lm_head.weight = decoder.embed_tokens.weight
        self._fill(weights.slots(decoder, self.decoder_tensor), skip)
        return decoder

    def _fill(
        self, targets: dict[str, Tensor], skip: Callable[[str], bool], arrange: Callable[[str, Any], Any] | None = None
    ) -> None:
        """`arrange` stands in for a stored tensor that the network lays out in another way."""
        if self.model.has_random_weights:
            weights.seed(targets)
        else:
            stored = weights.open_tensors(self.model.download(), self.model.registration.rename)
            stored = {name: arrange(name, tensor) for name, tensor in stored.items()} if arrange else stored
            weights.load(stored, targets, lambda name: skip(name) or self.is_unused(name))
