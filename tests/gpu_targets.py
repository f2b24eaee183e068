"""Compiles the attention kernels for a GPU that need not be there: `python -m tests.gpu_targets 75`.

It prints each kernel's tiles and shared memory as JSON. It needs a process of its own, without Triton's interpreter.
"""

import json
import sys
from types import SimpleNamespace

import torch

from triptych.runtime.attention import AttentionSpec
from triptych.runtime.kernels.gpu import tiles

# The most shared memory for one thread block, by compute capability: T4, A100, A10, L4 and H100.
TARGETS = {
    capability: tiles.GpuLimits(capability // 10, kibibytes * 1024)
    for capability, kibibytes in {75: 64, 80: 163, 86: 99, 89: 99, 90: 227}.items()
}


class CompileOnly:
    """Stands in for a kernel, so that a launch compiles it with the launch's own arguments."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.result = None

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            compiled = self.kernel.warmup(*arguments, grid=grid, **options)
            named = dict(zip(self.kernel.arg_names, arguments, strict=True))
            self.result = {"shared": compiled.metadata.shared, "tiles": [named.get("ROWS"), named.get("KEYS")]}

        return launch


def compile_for(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from triptych.runtime.kernels.gpu import paged_attention, varlen_attention

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    tiles.gpu_limits = lambda device: TARGETS[capability]
    paged_attention._attend = CompileOnly(paged_attention._attend)
    paged_attention._merge = CompileOnly(paged_attention._merge)
    varlen_attention._attend = CompileOnly(varlen_attention._attend)
    results = {}
    blocks = torch.zeros(1, 4, dtype=torch.int64)
    for bits, dtype in {16: torch.bfloat16 if capability >= 80 else torch.float16, 32: torch.float32}.items():
        for name, dim, rows, splits in [("prefill", 64, 128, 1), ("prefill", 128, 128, 1), ("decode", 128, 16, 8)]:
            queries = torch.zeros(1, 32, dim, dtype=dtype)
            cache = torch.zeros(1, 16, 16, dim, dtype=dtype)
            paged_attention.attend(
                queries, cache, AttentionSpec(32, 8, dim, 1.0), blocks, blocks[0], queries, rows, splits
            )
            results[f"{name} {dim} in {bits} bits"] = paged_attention._attend.result
        # Keye's heads of 72 are padded to the 80 of Nemotron Parse.
        varlen_attention.attend_varlen(*torch.zeros(1, 3, 16, 80, dtype=dtype).unbind(1), (1,))
        results[f"vision 80 in {bits} bits"] = varlen_attention._attend.result
    return results


if __name__ == "__main__":
    print(json.dumps(compile_for(int(sys.argv[1]))))
