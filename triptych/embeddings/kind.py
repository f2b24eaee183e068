"""The kinds of model that embed and rerank. They accept no checkpoint yet."""

from triptych.graph.kind import ModelKind


class EmbeddingModel(ModelKind):
    pass


class RerankModel(ModelKind):
    pass
