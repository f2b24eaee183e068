"""Runs a step's work through the network. It owns the KV cache's tensors."""

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.engines.native.attention import CpuAttention, GpuAttention, MixedAttention
from triptych.engines.native.batch import Batch, filled_in, send, upload
from triptych.engines.native.block_manager import PAGE, blocks_for
from triptych.engines.native.cuda_graphs import DecodeGraphs
from triptych.engines.native.sampler import Row, Sampled, sample
from triptych.engines.native.scheduler import Work
from triptych.models.network import Attend, Network
from triptych.runtime import kernels
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import to_tensor
from triptych.runtime.rotary import Angles
from triptych.types import Embeddings

if TYPE_CHECKING:
    from triptych.engines.native.cpu_program import DecodeProgram


class Runner:
    @torch.inference_mode()
    def __init__(self, network: Network, device: Device, pages: int, most_rows: int, context: int) -> None:
        self._network, self._device, self._rotary = network, device, network.rotary(device.torch)
        self._axes = 3 if self._rotary and self._rotary.axes.any() else 1
        # Zeros, because masked entries are still multiplied, and must be finite.
        shape = (len(network.layers), pages + 1, PAGE, 2 * network.kv_heads, network.head_dim)
        self._layers = torch.zeros(shape, dtype=device.dtype, device=device.torch).unbind()
        self._graphs: DecodeGraphs | DecodeProgram | None = None
        if device.is_gpu and device.ranks.size == 1 and network.can_capture():
            self._graphs = DecodeGraphs(self._decode, self._layers, most_rows, blocks_for(context), self._axes)
        elif device.torch.type == "cpu" and kernels.HAS_CPU_KERNELS and self._rotary:
            from triptych.engines.native import cpu_program

            if rows := min(cpu_program.program_rows(network), most_rows):
                self._graphs = cpu_program.DecodeProgram(network, self._rotary, self._layers, rows, blocks_for(context))
        # Whether `run` returns before its results are ready, so that another step can be queued behind it.
        self.queues = isinstance(self._graphs, DecodeGraphs)

    @torch.inference_mode()
    def run(self, works: list[Work], chosen: Tensor | None = None) -> tuple[Sampled, Tensor]:
        """A token and a hidden state for each row that samples. For `chosen`, see `filled_in`."""
        batch = Batch.of(works, self._axes)
        decoding = all(work.start >= work.request.prompt_length for work in works)
        if self._graphs and decoding and len(batch.token_ids) <= self._graphs.most_rows:
            graphs = self._graphs
            hidden = graphs.run(batch.as_singles(), chosen) if isinstance(graphs, DecodeGraphs) else graphs.run(batch)
        else:
            hidden = self._device.ranks.run(self._forward, batch, _media_rows(works, batch), chosen)
        rows = [Row(work.request, ahead) for work in works for ahead in range(work.samples)]
        ends = [
            row + w.end - w.start - left
            for w, row in zip(works, batch.rows, strict=True)
            for left in range(w.samples, 0, -1)
        ]
        if not ends:
            return Sampled(torch.empty(0)), hidden[:0]
        if ends != list(range(len(hidden))):
            hidden = hidden[upload(ends, self._device.torch)]
        return sample(self._network.lm_head(hidden[:, : self._network.config.hidden_size]), rows, chosen), hidden

    @torch.inference_mode()
    def export(self, pages: list[int], tokens: range) -> Tensor:
        """A copy of a request's keys and values, [layers, tokens, 2 * kv_heads, dim]."""
        indices = np.arange(tokens.start, tokens.stop)
        slots = upload(np.asarray(pages)[indices // PAGE] * PAGE + indices % PAGE, self._device.torch)
        return torch.stack([layer.flatten(0, 1)[slots] for layer in self._layers])

    def _decode(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self._network(self._network.embed(token_ids), self._angles(positions), attend)

    def _angles(self, positions: Tensor) -> Angles | None:
        return Angles(self._rotary, positions) if self._rotary else None

    def _forward(self, batch: Batch, media: list[tuple[np.ndarray, Embeddings]], chosen: Tensor | None) -> Tensor:
        network, device = self._network, self._device.torch
        x = network.embed(filled_in(upload(batch.token_ids, device), chosen))
        for rows, embeddings in media:
            values = send(to_tensor(embeddings), device).to(x)
            if (wider := values.shape[1] - x.shape[1]) > 0:
                x = F.pad(x, (0, wider))
            x[upload(rows, device), : values.shape[1]] = values
        attend: Attend
        if self._device.is_gpu:
            attend = GpuAttention.of(self._layers, batch, network.heads // network.kv_heads)
        else:
            attend = CpuAttention(self._layers, batch)
        if batch.whole:
            attend = MixedAttention(attend, self._layers, batch)
        return network(x, self._angles(upload(batch.positions, device)), attend)


def _media_rows(works: list[Work], batch: Batch) -> list[tuple[np.ndarray, Embeddings]]:
    """Rows of the batch, and the embeddings that replace them."""
    media = []
    for (request, start, end), row in zip(works, batch.rows, strict=True):
        for span, embeddings in zip(request.prompt.media, request.embeddings, strict=True):
            rows = slice(*np.searchsorted(span.indices, (start, end)))
            if rows.start < rows.stop:
                part = Embeddings(embeddings.data[span.rows(rows)], embeddings.dtype)
                media.append((span.indices[rows] - start + row, part))
    return media
