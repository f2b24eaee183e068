"""The kind of model that transcribes. It accepts no checkpoint yet."""

from triptych.graph.kind import ModelKind


class SpeechModel(ModelKind):
    pass
