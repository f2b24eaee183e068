"""A vision encoder's layers as CUDA graphs. For one or two images, launching them takes longer than running them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import upload
from triptych.runtime.kernels.hopper import attention as hopper
from triptych.runtime.kernels.hopper.program import KEYS
from triptych.runtime.varlen import PackedLayers
from triptych.settings import MIB

# A batch is padded to the next of these numbers of patches. A larger batch keeps the GPU busy without a graph.
_SIZES = (*range(256, 4096, 256), *range(4096, 8192 + 1, 512))
# Buffers and activations take about 40 KiB for each patch, so this keeps them to 4% of the stage's memory.
_MEMORY_PER_PATCH = MIB


def capture_encoder_graphs(encoder: nn.Module, device: Device, has_adapter: Callable[[], bool]) -> None:
    """Call it on the thread and the stream that run the encoder. While `has_adapter()`, the graphs are not used."""
    sizes = [size for size in _SIZES if size * _MEMORY_PER_PATCH <= device.memory]
    # On a shared GPU, the graphs' memory would stay behind while the model sleeps.
    if not sizes or device.sleep:
        return
    for model in encoder.modules():
        if isinstance(model, PackedLayers) and hopper.supports(device.torch, device.dtype, model.width // model.heads):
            model.run_layers = EncoderGraphs(model, device, sizes, has_adapter)  # type: ignore[method-assign, assignment]


class EncoderGraphs:
    """Stands in for `run_layers`. A result is valid until the next call.

    Hopper's attention kernel reads the images' lengths from a buffer, so one graph serves images of any shapes.
    Padding's rows are in no image, and whatever they hold reaches no other row.
    """

    def __init__(self, model: PackedLayers, device: Device, sizes: list[int], has_adapter: Callable[[], bool]) -> None:
        self._run_layers = model.run_layers
        self._head_dim = model.width // model.heads
        self._sizes = sizes
        self._has_adapter = has_adapter
        self._x = torch.zeros(sizes[-1], model.width, dtype=device.dtype, device=device.torch)
        self._residual = torch.zeros_like(self._x)
        self._coordinates = self._x.new_zeros(sizes[-1], 2, dtype=torch.int64)
        # An image has at least KEYS patches, and so has each of its spans but the last.
        self._spans = self._coordinates.new_zeros(2 * sizes[-1] // KEYS, 4)
        self._result = self._forward(sizes[-1])
        self._patches_per_row = sizes[-1] // len(self._result)
        pool = torch.cuda.graph_pool_handle()
        # The largest graph is captured first, so that the smaller ones reuse its memory.
        self._graphs = {size: self._capture(size, pool) for size in reversed(sizes)}

    def __call__(self, x: Tensor, residual: Tensor, coordinates: Tensor, lengths: tuple[int, ...]) -> Tensor:
        patches = len(x)
        if patches > self._sizes[-1] or min(lengths) < KEYS or self._has_adapter():
            return self._run_layers(x, residual, coordinates, lengths)
        self._x[:patches] = x
        self._residual[:patches] = residual
        self._coordinates[:patches] = coordinates
        spans = hopper.varlen_spans(lengths, self._head_dim)
        spans += [(0, 0, 0, 0)] * (len(self._spans) - len(spans))
        self._spans.copy_(upload(spans, x.device))
        self._graphs[next(size for size in self._sizes if size >= patches)].replay()
        return self._result[: patches // self._patches_per_row]

    def _forward(self, size: int) -> Tensor:
        return self._run_layers(self._x[:size], self._residual[:size], self._coordinates[:size], self._spans)

    def _store_result(self, size: int) -> None:
        self._result[: size // self._patches_per_row] = self._forward(size)

    def _capture(self, size: int, pool: Any) -> torch.cuda.CUDAGraph:
        self._store_result(size)  # Kernels cannot be compiled during a capture.
        graph = torch.cuda.CUDAGraph()
        # cuBLAS has a workspace for each stream. The decoder's graphs run at the same time, and must not share it.
        with torch.cuda.graph(graph, pool, torch.cuda.current_stream(), "thread_local"):
            self._store_result(size)
        return graph
