"""Looks inside vLLM's workers, through its `worker_extension_cls`."""

import asyncio

PROBE = {"worker_extension_cls": f"{__name__}.Probe"}


class Probe:
    def tensor_sizes(self):
        model = self.get_model()
        sizes = {name: tensor.numel() for name, tensor in model.state_dict().items()}
        # On a CPU, a linear layer hands its weight over to oneDNN.
        for name, layer in model.named_modules():
            if hasattr(layer, "output_size_per_partition"):
                sizes[f"{name}.weight"] = layer.input_size_per_partition * layer.output_size_per_partition
        return sizes

    def is_compiled(self):
        model = self.get_model()
        return not model.do_not_compile and (model.compiled or model.aot_compiled_fn is not None)


def tensor_sizes(engine):
    """By name, for each worker."""
    return asyncio.run_coroutine_threadsafe(engine._llm.collective_rpc("tensor_sizes"), engine._loop).result()


def is_compiled(engine):
    (compiled,) = asyncio.run_coroutine_threadsafe(engine._llm.collective_rpc("is_compiled"), engine._loop).result()
    return compiled
