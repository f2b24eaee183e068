"""Runs one step through the network and the sampler. The runner owns the KV cache and the recurrent states."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from triptych.engines.native.attention import CpuAttention, GpuAttention, MixedAttention, TorchAttention
from triptych.engines.native.batch import Batch, fill_placeholders
from triptych.engines.native.block_manager import BLOCK_SIZE, blocks_for
from triptych.engines.native.cuda_graphs import CudaGraphs
from triptych.engines.native.kv_cache import AllocateLayer, allocate_kv_cache
from triptych.engines.native.prefill_graphs import PrefillGraphs, has_static_prefill
from triptych.engines.native.recurrence import GpuRecurrence, LayerState, TorchRecurrence
from triptych.engines.native.sampler import Row, Sampled, Sampler, sample
from triptych.engines.native.scheduler import Work
from triptych.engines.native.sizing import Sizing
from triptych.models.network import Attend, Network, Recur, StepInputs
from triptych.runtime import kernels
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import upload, upload_embeddings
from triptych.types import Embeddings

if TYPE_CHECKING:
    from triptych.engines.native.cpu_program import DecodeProgram


class ModelRunner:
    @torch.inference_mode()
    def __init__(
        self, network: Network, device: Device, sizing: Sizing, context: int, allocate: AllocateLayer | None = None
    ) -> None:
        max_rows = sizing.max_rows
        self._network = network
        self._device = device
        self._axes = network.position_axes
        self._kv_caches = allocate_kv_cache(
            network.attention_specs, sizing.max_blocks, device, sizing.has_fp8_cache, allocate
        )
        self._states = [LayerState(spec, spec.allocate(sizing.num_states)) for spec in network.delta_net_specs]
        if device.sleep:
            device.sleep.hold_scratch(tensor for layer in self._states for tensor in layer.state)
        self._has_cpu_kernel = not device.is_gpu and hasattr(kernels.on(self._kv_caches[0].blocks), "attend_paged")
        self._graphs: CudaGraphs | DecodeProgram | None = None
        if device.is_gpu and device.ranks.size == 1 and network.can_capture():
            self._graphs = CudaGraphs(network, self._kv_caches, self._states, max_rows, blocks_for(context))
        elif device.torch.type == "cpu" and kernels.HAS_CPU_KERNELS and not sizing.has_fp8_cache:
            from triptych.engines.native import cpu_program

            rows = min(cpu_program.max_program_rows(network), max_rows)
            if rows:
                self._graphs = cpu_program.DecodeProgram(network, self._kv_caches, rows, blocks_for(context))
        self._prefill_graphs: PrefillGraphs | None = None
        if isinstance(self._graphs, CudaGraphs) and sizing.media_width and has_static_prefill(network):
            self._prefill_graphs = PrefillGraphs(network, self._kv_caches, sizing, blocks_for(context))
        # If `run` returns before its results are ready, another step can be queued behind it.
        self.runs_async = isinstance(self._graphs, CudaGraphs)
        self.runs_multi_step = self.runs_async and not self._states and not network.has_mtp_layer

    @torch.inference_mode()
    def run(
        self, works: list[Work], previous_tokens: Tensor | None = None, guess: bool = False
    ) -> tuple[Sampled, Tensor]:
        """Returns a token and a hidden state for each row that samples. `previous_tokens` fill the placeholders.

        With `guess`, the network's MTP layer also guesses the token after each.
        """
        batch = Batch.of(works, self._axes)
        graphs = self._graphs
        decoding = all(work.start >= work.request.prompt_length for work in works)
        if not graphs or not decoding or len(batch.token_ids) > graphs.max_rows:
            graphs = None
            hidden = self._device.ranks.run(self._forward, batch, _media_rows(works, batch), previous_tokens)
        elif isinstance(graphs, CudaGraphs):
            hidden = graphs.run(batch.as_decodes(), previous_tokens)
        else:
            hidden = graphs.run(batch)
        rows = [Row(work.request, num_drafted) for work in works for num_drafted in range(work.num_samples)]
        logits_indices = [
            first_row + work.end - work.start - from_end
            for work, first_row in zip(works, batch.first_rows, strict=True)
            for from_end in range(work.num_samples, 0, -1)
        ]
        sampling: Tensor | slice = slice(len(rows))
        if logits_indices != list(range(len(rows))):
            sampling = upload(logits_indices, self._device.torch)
        if rows:
            sampled = sample(self._network.logits(hidden[sampling]), rows, previous_tokens)
        else:
            sampled = Sampled(torch.empty(0))
        if self._network.has_mtp_layer:
            next_ids = fill_placeholders(upload(_next_token_ids(works, batch), self._device.torch), previous_tokens)
            if rows:
                next_ids[sampling] = sampled.tokens
            guess = guess and bool(rows)
            if isinstance(graphs, CudaGraphs):
                predicted = graphs.run_mtp(next_ids, keys_only=not guess)
            else:
                inputs = self._inputs(batch, next_ids, _media_rows(works, batch, shift=1))
                predicted = self._network.mtp_step(inputs, hidden, keys_only=not guess)
            if guess:
                sampled.guesses = Sampled(self._network.logits(predicted[sampling]).argmax(-1))
        return sampled, hidden[sampling]

    @torch.inference_mode()
    def run_multi_step(self, works: list[Work], previous_tokens: Tensor | None) -> tuple[Sampled, Tensor]:
        """Queues a decoding step for each token of the longest work. Each feeds its tokens to the next on the GPU.

        The result has each work's tokens in a row, as `run` would give them, and the last step's hidden states.
        """
        graphs = self._graphs
        assert isinstance(graphs, CudaGraphs)
        counts = np.array([end - start for _, start, end in works])
        num_steps = int(counts.max())
        batch = Batch.of([Work(request, start, start + 1) for request, start, _ in works], self._axes)
        hidden = graphs.run(batch, previous_tokens)
        later_steps = graphs.upload_later_steps([batch.steps_later(n, n < counts) for n in range(1, num_steps)])
        logits = self._network.logits(hidden)
        sampler = Sampler([Row(work.request) for work in works], logits, previous_tokens, num_steps)
        tokens = sampler.sample(logits)
        for inputs in later_steps:
            hidden = graphs.run_later_step(inputs, tokens)
            tokens = sampler.sample(self._network.logits(hidden))
        return sampler.results(counts), hidden

    @torch.inference_mode()
    def export(self, block_table: list[int], tokens: range) -> Tensor:
        """Returns a copy of a request's keys and values, [layers, tokens, 2 * kv_heads, dim]."""
        indices = np.arange(tokens.start, tokens.stop)
        slots = upload(
            np.asarray(block_table)[indices // BLOCK_SIZE] * BLOCK_SIZE + indices % BLOCK_SIZE, self._device.torch
        )
        return torch.stack([layer.blocks.flatten(0, 1)[slots] for layer in self._kv_caches])

    def _forward(
        self, batch: Batch, media: list[tuple[np.ndarray, Embeddings]], previous_tokens: Tensor | None
    ) -> Tensor:
        if self._prefill_graphs and self._prefill_graphs.can_run(batch):
            return self._prefill_graphs.run(batch, self._upload_media(media), previous_tokens)
        token_ids = fill_placeholders(upload(batch.token_ids, self._device.torch), previous_tokens)
        recur: Recur | None = None
        if self._states and self._device.is_gpu:
            # The chunked kernels need Ampere, as bfloat16 does, and would round float32 to TF32.
            recur = GpuRecurrence.of(self._states, batch, use_chunks=self._device.dtype == torch.bfloat16)
        elif self._states:
            recur = TorchRecurrence(self._states, batch)
        return self._network.step(self._inputs(batch, token_ids, media, recur))

    def _inputs(
        self, batch: Batch, token_ids: Tensor, media: list[tuple[np.ndarray, Embeddings]], recur: Recur | None = None
    ) -> StepInputs:
        device = self._device.torch
        attend: Attend
        if self._device.is_gpu:
            attend = GpuAttention.of(self._kv_caches, batch)
        elif self._has_cpu_kernel:
            attend = CpuAttention(self._kv_caches, batch)
        else:
            attend = TorchAttention(self._kv_caches, batch)
        if batch.bidirectional:
            attend = MixedAttention(attend, self._kv_caches, batch)

        def store(layer: int, kv: Tensor) -> None:
            self._kv_caches[layer].store(upload(batch.slots, device), kv)

        return StepInputs(token_ids, upload(batch.positions, device), attend, self._upload_media(media), recur, store)

    def _upload_media(self, media: list[tuple[np.ndarray, Embeddings]]) -> list[tuple[Tensor, Tensor]]:
        device = self._device.torch
        return [(upload(rows, device), upload_embeddings(embeddings, device)) for rows, embeddings in media]


def _next_token_ids(works: list[Work], batch: Batch) -> np.ndarray:
    """The token after each row's own. It is 0 for the rows that sample theirs."""
    token_ids = np.zeros_like(batch.token_ids)
    for (request, start, end), row in zip(works, batch.first_rows, strict=True):
        known = request.tokens[start + 1 : end + 1]
        token_ids[row : row + len(known)] = known
    return token_ids


def _media_rows(works: list[Work], batch: Batch, shift: int = 0) -> list[tuple[np.ndarray, Embeddings]]:
    """Returns the batch's rows that are media tokens, with the embeddings that replace them.

    With a `shift` of 1, each row stands for the token after its own.
    """
    media = []
    for (request, start, end), row in zip(works, batch.first_rows, strict=True):
        if start + shift >= request.prompt_length:
            continue
        for span, embeddings in zip(request.prompt.media, request.embeddings, strict=True):
            rows = slice(*np.searchsorted(span.indices, (start + shift, end + shift)))
            if rows.start < rows.stop:
                part = replace(embeddings, data=embeddings.data[span.rows(rows)])
                media.append((span.indices[rows] - shift - start + row, part))
    return media
