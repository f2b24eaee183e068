"""The decoder stage: a prompt and its embeddings in, text out. What is here means the same on every engine."""

import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from triptych.devices.device import Device
from triptych.engines.native.engine import NativeEngine
from triptych.engines.protocol import Engine
from triptych.errors import BadRequest
from triptych.families.base import Family
from triptych.text.detokenizer import Detokenizer
from triptych.types import Embeddings, Options, Prompt, Sampling, TextChunk, Usage


class Decoder:
    def __init__(self, family: Family, device: Device) -> None:
        self._tokenizer = family.tokenizer.backend_tokenizer
        self._defaults, self._vocabulary = family.generation, family.text_config.vocab_size
        ends = self._defaults.get("eos_token_id")
        ends = [*(ends if isinstance(ends, list) else [ends]), family.tokenizer.eos_token_id]
        self._ends = frozenset(token for token in ends if token is not None)
        settings = family.model.settings.decoder
        self.engine: Engine = NativeEngine(family.load_decoder(device), device, settings, family.context)

    async def generate(
        self, prompt: Prompt, embeddings: Sequence[Embeddings], options: Options
    ) -> AsyncGenerator[TextChunk, None]:
        text, count = Detokenizer(self._tokenizer, options.stop), 0
        sampling = self._settle(options, len(prompt.token_ids))
        async with aclosing(self.engine.generate(prompt, embeddings, sampling)) as chunks:
            async for chunk in chunks:
                pieces = []
                for token in chunk.token_ids:
                    pieces.append("" if token in sampling.stop_token_ids else text.add(token))
                    if text.stopped:
                        break
                count += len(pieces)
                finish_reason = "stop" if text.stopped else chunk.finish_reason
                rest = text.flush() if finish_reason else ""
                usage = Usage(len(prompt.token_ids), count, chunk.cached_tokens)
                yield TextChunk("".join(pieces) + rest, chunk.token_ids[: len(pieces)], finish_reason, usage)
                if finish_reason:
                    return

    def stats(self) -> dict[str, int]:
        return self.engine.stats()

    def _settle(self, options: Options, prompt_tokens: int) -> Sampling:
        """The checkpoint's generation config fills in what the request leaves out. It is greedy unless that samples."""
        for token in options.logit_bias or ():
            if not 0 <= token < self._vocabulary:
                raise BadRequest(
                    f"logit_bias: {token} is not among the {self._vocabulary} token ids.", "invalid_value", "logit_bias"
                )

        def settled(name: str, neutral: float) -> Any:
            return next(v for v in (getattr(options, name), self._defaults.get(name), neutral) if v is not None)

        samples = self._defaults.get("do_sample") or any(
            value is not None for value in (options.temperature, options.top_p, options.top_k)
        )
        return Sampling(
            max_tokens=options.max_tokens or max(self.engine.context - prompt_tokens, 1),
            temperature=settled("temperature", 1.0) if samples else 0.0,
            top_p=settled("top_p", 1.0),
            top_k=max(settled("top_k", 0), 0),
            seed=secrets.randbits(63) if options.seed is None else options.seed,
            presence_penalty=options.presence_penalty or 0.0,
            frequency_penalty=options.frequency_penalty or 0.0,
            repetition_penalty=settled("repetition_penalty", 1.0),
            logit_bias=options.logit_bias or {},
            stop_token_ids=frozenset() if options.ignore_eos else self._ends,
        )
