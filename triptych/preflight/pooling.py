"""An embedding model or a reranker, as far as it can be built without its weights."""

from dataclasses import dataclass, replace

import torch

from triptych.embeddings.calls import ENCODER
from triptych.embeddings.head import build_head
from triptych.embeddings.images import ImagePreprocessor
from triptych.embeddings.kind import PoolingModel
from triptych.embeddings.network import build_without_weights, read_config
from triptych.embeddings.tokenizer import TextTokenizer
from triptych.preflight.memory import StageMemory, stage_memory, uses_gpu
from triptych.settings import Limits


@dataclass(frozen=True)
class PoolingSummary:
    path: str
    max_tokens: int
    memory: StageMemory


def summarize(kind: PoolingModel) -> PoolingSummary:
    """Raises what a replica's load would, but for faults in the weights."""
    model = kind.model
    layout = kind.layout
    config = read_config(model)
    parameters = list(build_without_weights(model, layout, config).parameters())
    with torch.device("meta"):
        parameters += build_head(layout).parameters()
    settings = model.settings.model_copy(update={"dtype": kind.dtype(uses_gpu(model, ENCODER))})
    memory = stage_memory(replace(model, settings=settings), ENCODER, parameters, on_vllm=False)

    path = "a reranker" if kind.reranks else "an embedding model for text"
    if model.family_spec.modalities:
        ImagePreprocessor(model, Limits())
        path += " and images"
    steps = [f"{' and '.join(layout.pooling)} pooling"] if layout.pooling else []
    steps += [module.name for module in layout.head]
    if steps:
        path += f", with {', then '.join(steps)}"
    return PoolingSummary(path, TextTokenizer(model, layout, config).max_tokens, memory)
