"""vLLM's GPU worker, for a GPU that other processes use too."""

import torch
from vllm.v1.worker.gpu_worker import Worker

# CUDA graphs and libraries' workspaces come after the profile run. They get this much of vLLM's share.
_GRAPH_SHARE = 0.05
_MIN_GRAPH_BYTES = 2**29


class SharedGpuWorker(Worker):
    """Sizes the KV cache from this process's own allocations.

    vLLM goes by the change in the whole GPU's free memory. It would take a neighbour that loads meanwhile for a part
    of itself, and it fails an assertion if one frees memory.
    """

    def extensible_kv_cache_unsupported_reason(self) -> str:
        return "it is sized from the free memory of a GPU that other processes share"

    def determine_available_memory(self) -> int:
        # Given a size, vLLM makes its profile run, which compiles the model, and measures nothing.
        self.cache_config.kv_cache_memory_bytes = self.requested_memory
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats(self.device)
        share = super().determine_available_memory()
        peak = torch.accelerator.max_memory_allocated(self.device)
        torch.accelerator.empty_cache()
        cache_bytes = int(share - peak - max(share * _GRAPH_SHARE, _MIN_GRAPH_BYTES))
        self.cache_config.kv_cache_memory_bytes = cache_bytes
        return cache_bytes
