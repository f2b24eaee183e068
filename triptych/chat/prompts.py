"""Turns messages into a prompt. It runs in `media`, or in the decoder's replica if that saves a call."""

from dataclasses import replace
from functools import cached_property

from triptych.chat.affinity import affinity_key, raw_affinity_key
from triptych.errors import BadRequest, check_fits, context_exceeded, invalid
from triptych.models.multimodal import media_of
from triptych.models.processor import Processor
from triptych.text.answers.output_format import OutputFormatBuilder
from triptych.types import ChatOptions, Message, Prompt, RawPrompt

# A prompt of this many characters and media tokens takes a millisecond or two to build.
_MAX_QUICK_SIZE = 4096
# The template's work for a message, or for a part of one, counts as this many characters.
_PART_SIZE = 64


def is_quick_to_build(messages: list[Message], options: ChatOptions) -> bool:
    """Whether an event loop should build the prompt itself. Handing a small one to a thread triples its cost."""
    has_grammar = options.tools or options.schema is not None or options.constraint
    if has_grammar or any(message.extras for message in messages):
        return False
    parts = [part for message in messages for part in message.parts]
    characters = sum(len(part) for part in parts if isinstance(part, str))
    media_tokens = sum(media_info.tokens for media_info in media_of(messages))
    return characters + media_tokens + _PART_SIZE * (len(messages) + len(parts)) <= _MAX_QUICK_SIZE


class PromptBuilder:
    def __init__(self, processor: Processor) -> None:
        self._processor = processor

    def build(self, messages: list[Message], options: ChatOptions) -> Prompt:
        """Refuses a prompt that is too long, or a schema that cannot be enforced, before any image is encoded."""
        self._output_formats.check(messages, options)
        media_tokens = sum(media_info.tokens for media_info in media_of(messages))
        if media_tokens > self._processor.context:
            raise context_exceeded(f"over {media_tokens}", self._processor.context)
        prompt = self._processor.prompt(messages, options)
        self._check_fits(prompt.token_ids, options)
        form = self._output_formats.build(prompt.token_ids, options)
        return replace(prompt, form=form, affinity_key=affinity_key(messages, options.adapter))

    def build_raw(self, given: RawPrompt, options: ChatOptions) -> Prompt:
        processor = self._processor
        try:
            if isinstance(given.content, str):
                token_ids = processor.template.encode_raw(given.content, given.add_special_tokens)
            else:
                token_ids = given.content
            self._check_fits(token_ids, options)
        except BadRequest as error:
            raise error.renamed({"messages": given.param}) from None
        if not token_ids:
            raise invalid(given.param, "it has no tokens")
        self._check_token_ids(token_ids, given.param)
        form = self._output_formats.build(token_ids, options, is_raw=True)
        return Prompt(token_ids, form=form, affinity_key=raw_affinity_key(given, options.adapter), is_raw=True)

    def detokenize(self, token_ids: list[int]) -> str:
        if len(token_ids) > self._processor.context:
            raise context_exceeded(f"over {len(token_ids)}", self._processor.context).renamed({"messages": "prompt"})
        self._check_token_ids(token_ids, "prompt")
        return str(self._processor.vocabulary.backend.decode(token_ids, skip_special_tokens=False))

    def _check_fits(self, token_ids: list[int], options: ChatOptions) -> None:
        context = self._processor.context
        max_tokens = options.max_tokens or 1
        # As in vLLM, a maximum that is over the whole context is a mistake, and is never clipped.
        is_clipped = options.clips_to_context and max_tokens <= context
        check_fits(len(token_ids) + (1 if is_clipped else max_tokens), context)

    def _check_token_ids(self, token_ids: list[int], param: str) -> None:
        size = self._processor.vocabulary.size
        if (highest := max(token_ids, default=0)) >= size:
            raise invalid(param, f"{highest} is not among the {size} token ids")

    @cached_property
    def _output_formats(self) -> OutputFormatBuilder:
        processor = self._processor
        return OutputFormatBuilder(
            processor.template, processor.vocabulary, processor.wraps_answers, bool(processor.thinking_suffixes)
        )
