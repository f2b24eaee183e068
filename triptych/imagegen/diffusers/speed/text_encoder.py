"""A text encoder as one CUDA graph. Launching its kernels from Python takes four times as long as running them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triptych.runtime.devices.device import Device

_OPTIONS = {"output_hidden_states": True, "use_cache": False}


class GraphedTextEncoder:
    """Stands in for `forward`. A call with another shape or other options runs without the graph.

    The next call overwrites the result, so the pipeline must copy the hidden states that it keeps.
    """

    @torch.inference_mode()
    def __init__(self, forward: Callable[..., Any], num_tokens: int, device: Device) -> None:
        self._forward = forward
        self._input_ids = torch.zeros(1, num_tokens, dtype=torch.int64, device=device.torch)
        self._mask = torch.ones_like(self._input_ids)
        # With padding, the warm-up builds a mask and so takes the same kernels as the capture.
        self._mask[:, -1] = 0
        forward(input_ids=self._input_ids, attention_mask=self._mask, **_OPTIONS)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._output = forward(input_ids=self._input_ids, attention_mask=self._mask, **_OPTIONS)

    def __call__(self, input_ids: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        if input_ids.shape != self._input_ids.shape or _OPTIONS | options != _OPTIONS:
            return self._forward(input_ids=input_ids, attention_mask=attention_mask, **options)
        self._input_ids.copy_(input_ids)
        self._mask.copy_(attention_mask)
        self._graph.replay()
        return self._output
