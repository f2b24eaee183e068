"""The one stage of an embedding model or a reranker. It tokenizes, and batches the inputs of all its calls."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from triptych.chat.media import all_at_once
from triptych.embeddings.calls import ENCODER
from triptych.embeddings.layout import Layout
from triptych.embeddings.network import PoolingNetwork, read_config
from triptych.embeddings.padding import choose_batch
from triptych.embeddings.tokenizer import TextTokenizer
from triptych.embeddings.types import EncoderInput, EncoderOutput
from triptych.errors import LoadError, Unavailable, invalid
from triptych.graph.batcher import Batcher
from triptych.models.model import Model
from triptych.runtime.devices.device import Device
from triptych.runtime.health import Failure, Health

# A batch's tokens, with its padding. A CPU is fastest while the activations fit its cache.
_CPU_BATCH_TOKENS = 1024
_GPU_BATCH_TOKENS = 16_384
_MAX_BATCH_INPUTS = 512


class PoolingEncoder:
    def __init__(self, model: Model, layout: Layout, device: Device) -> None:
        config = read_config(model)
        self.tokenizer = TextTokenizer(model, layout, config)
        self._layout = layout
        self._network = PoolingNetwork(model, layout, config, self.tokenizer.pad_token_id, device)
        self._health = Health(ENCODER)
        self._tokenizer_thread = ThreadPoolExecutor(1, "tokenizer")
        choose = partial(choose_batch, max_tokens=_GPU_BATCH_TOKENS if device.is_gpu else _CPU_BATCH_TOKENS)
        self._batcher = Batcher(self._compute, _MAX_BATCH_INPUTS, choose, device.compute_lock)
        self._tokens = 0
        self._padding_tokens = 0
        self._known_good = self.tokenizer.encode(["a test"])
        try:
            self.width: int = self._forward(self._known_good).shape[1]
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise LoadError(f"a trial text failed with {type(error).__name__}: {error}") from error
        if layout.activation and self.width != 1:
            raise LoadError(f"it gives {self.width} numbers for a document, and a reranker gives one")

    async def tokenize(self, texts: list[str], prompt: str, query: str | None) -> list[EncoderInput]:
        return await asyncio.wrap_future(self._tokenizer_thread.submit(self.tokenizer.encode, texts, prompt, query))

    async def encode(self, inputs: list[EncoderInput], dimensions: int | None, background: bool) -> list[EncoderOutput]:
        """Cancelling drops the inputs whose batch has not begun."""
        if dimensions and dimensions > self.width:
            raise invalid("dimensions", f"this model's vectors have {self.width} dimensions")
        vectors = np.stack(await all_at_once([self._batcher.submit(each, background) for each in inputs]))
        if not np.isfinite(vectors).all():
            raise Unavailable("The model's output is not finite. In float16, try another dtype.", "encoder_failed")
        vectors = self._shortened(vectors, dimensions or self._layout.default_dimensions or self.width)
        return [
            EncoderOutput(vector, each.tokens, each.truncated) for vector, each in zip(vectors, inputs, strict=True)
        ]

    def stats(self) -> dict[str, int]:
        return self._batcher.stats() | {"tokens": self._tokens, "padding_tokens": self._padding_tokens}

    def check_health(self) -> None:
        self._health.check()

    def _shortened(self, vectors: NDArray[Any], dimensions: int) -> NDArray[Any]:
        """Vectors of length 1 keep that length."""
        if dimensions >= self.width:
            return vectors
        vectors = vectors[:, :dimensions]
        if self._layout.normalizes:
            return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return vectors

    def _compute(self, inputs: list[EncoderInput]) -> list[NDArray[Any]]:
        self._health.check()
        try:
            vectors = self._forward(inputs)
        except Exception as error:
            failure = Failure.logged(error, "The encoder stage failed")
        else:
            tokens = sum(each.tokens for each in inputs)
            self._tokens += tokens
            self._padding_tokens += len(inputs) * max(each.length for each in inputs) - tokens
            return list(vectors)
        failure.free_memory()
        self._health.probe(partial(self._forward, self._known_good))
        raise Unavailable(f"The encoder stage failed: {failure.cause}", "encoder_failed")

    @torch.inference_mode()
    def _forward(self, inputs: list[EncoderInput]) -> NDArray[Any]:
        return self._network(inputs).cpu().numpy()
