"""A CPU's KV cache takes memory only as it fills."""

import psutil
import torch

from triptych.runtime.devices.zeros import lazy_zeros


def test_lazy_zeros_take_memory_only_where_they_are_written():
    before = psutil.Process().memory_info().rss
    blocks = lazy_zeros((1024, 512, 1024), torch.bfloat16, torch.device("cpu"))
    blocks[3] = 1
    assert blocks[3].all() and not blocks[4].any() and not blocks[-1].any()
    assert psutil.Process().memory_info().rss - before < blocks.nbytes / 4
