"""Runs one step through the network and the sampler. The runner owns the KV cache's tensors."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from triptych.engines.native.attention import CpuAttention, GpuAttention, MixedAttention, TorchAttention
from triptych.engines.native.batch import Batch, fill_placeholders
from triptych.engines.native.block_manager import BLOCK_SIZE, blocks_for
from triptych.engines.native.cuda_graphs import CudaGraphs
from triptych.engines.native.kv_cache import allocate_kv_cache
from triptych.engines.native.sampler import Row, Sampled, sample
from triptych.engines.native.scheduler import Work
from triptych.models.network import Attend, Network, StepInputs
from triptych.runtime import kernels
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import to_tensor, upload, upload_tensor
from triptych.types import Embeddings

if TYPE_CHECKING:
    from triptych.engines.native.cpu_program import DecodeProgram


class ModelRunner:
    @torch.inference_mode()
    def __init__(self, network: Network, device: Device, num_blocks: int, max_rows: int, context: int) -> None:
        self._network = network
        self._device = device
        self._axes = network.position_axes
        self._kv_caches = allocate_kv_cache(network.attention_specs, num_blocks, device)
        self._has_cpu_kernel = not device.is_gpu and hasattr(kernels.on(self._kv_caches[0].blocks), "attend_paged")
        self._graphs: CudaGraphs | DecodeProgram | None = None
        if device.is_gpu and device.ranks.size == 1 and network.can_capture():
            self._graphs = CudaGraphs(network, self._kv_caches, max_rows, blocks_for(context))
        elif device.torch.type == "cpu" and kernels.HAS_CPU_KERNELS:
            from triptych.engines.native import cpu_program

            rows = min(cpu_program.max_program_rows(network), max_rows)
            if rows:
                self._graphs = cpu_program.DecodeProgram(network, self._kv_caches, rows, blocks_for(context))
        # If `run` returns before its results are ready, another step can be queued behind it.
        self.runs_async = isinstance(self._graphs, CudaGraphs)

    @torch.inference_mode()
    def run(self, works: list[Work], previous_tokens: Tensor | None = None) -> tuple[Sampled, Tensor]:
        """Returns a token and a hidden state for each row that samples. `previous_tokens` fill the placeholders."""
        batch = Batch.of(works, self._axes)
        graphs = self._graphs
        decoding = all(work.start >= work.request.prompt_length for work in works)
        if not graphs or not decoding or len(batch.token_ids) > graphs.max_rows:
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
        if not logits_indices:
            return Sampled(torch.empty(0)), hidden[:0]
        if logits_indices != list(range(len(hidden))):
            hidden = hidden[upload(logits_indices, self._device.torch)]
        return sample(self._network.logits(hidden), rows, previous_tokens), hidden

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
        token_ids = fill_placeholders(upload(batch.token_ids, device), previous_tokens)
        uploaded = [(upload(rows, device), upload_tensor(to_tensor(embeddings), device)) for rows, embeddings in media]
        return self._network.step(StepInputs(token_ids, upload(batch.positions, device), attend, uploaded))


def _media_rows(works: list[Work], batch: Batch) -> list[tuple[np.ndarray, Embeddings]]:
    """Returns the batch's rows that are media tokens, with the embeddings that replace them."""
    media = []
    for (request, start, end), row in zip(works, batch.first_rows, strict=True):
        for span, embeddings in zip(request.prompt.media, request.embeddings, strict=True):
            rows = slice(*np.searchsorted(span.indices, (start, end)))
            if rows.start < rows.stop:
                part = Embeddings(embeddings.data[span.rows(rows)], embeddings.dtype)
                media.append((span.indices[rows] - start + row, part))
    return media
