"""Looks inside vLLM's workers, through its `worker_extension_cls`."""

import asyncio

PROBE = {"worker_extension_cls": f"{__name__}.Probe"}


class Probe:
    def tensor_sizes(self):
        return {name: tensor.numel() for name, tensor in self.get_model().state_dict().items()}


def tensor_sizes(engine):
    """By name, for each worker."""
    return asyncio.run_coroutine_threadsafe(engine._llm.collective_rpc("tensor_sizes"), engine._loop).result()
