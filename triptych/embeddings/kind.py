"""Models that embed and models that rerank. Each has one stage, an encoder that pools its hidden states."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from triptych.embeddings.calls import ENCODER
from triptych.embeddings.layout import Layout, architecture, is_classifier, is_dual_encoder, read_layout, saved_as
from triptych.embeddings.task import EmbedTask, RerankTask
from triptych.errors import LoadError
from triptych.graph.kind import BatchLimits, Hardware, LoadedStages, ModelKind, StageGroup, Task, TaskContext
from triptych.models.model import Model
from triptych.models.registry import FamilySpec, find_family
from triptych.runtime.checkpoints.config import is_quantized
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import DType, Limits, ModelSettings

if TYPE_CHECKING:
    from triptych.media.pages.source import PageSource

_USED_KEYS = ("source", "revision", "kind", "weights", "aliases", "dtype", "trust_remote_code", "placement")
_VOCABULARY_FILES = ("vocab.txt", "spiece.model", "sentencepiece.bpe.model", "spm.model")
_ENCODER_ENDINGS = ("Model", "ForMaskedLM", "ForPreTraining")
_GENERATIVE_ENDINGS = ("LMHeadModel", "ChatModel")
# The calls that keep one replica busy when each has only one text.
_BATCH_CALLS = 32


class PoolingModel(ModelKind):
    reranks: ClassVar[bool]

    def __init__(self, model: Model, layout: Layout) -> None:
        super().__init__(model)
        self.layout = layout

    @classmethod
    def resolve(cls, name: str, settings: ModelSettings, checkpoint: Checkpoint) -> Self:
        if unused := [key for key in settings.changed if key not in _USED_KEYS and not key.startswith("encoder.")]:
            what = "a reranker" if cls.reranks else "an embedding model"
            raise LoadError(f"{what} has only an encoder stage, and no use for {', '.join(unused)}")
        if settings.encoder.quantization:
            raise LoadError("only the encoder of a chat model or a parser takes encoder.quantization")
        checkpoint = replace(checkpoint, with_code=settings.trust_remote_code, extra_files=_VOCABULARY_FILES)
        if is_quantized(checkpoint):
            raise LoadError("it is quantised, and only a chat model's weights may be")
        family_spec = FamilySpec(modalities=("image",) if is_dual_encoder(checkpoint) else (), supports_chat=False)
        return cls(Model(name, settings, checkpoint, family_spec), read_layout(checkpoint, cls.reranks))

    @property
    def groups(self) -> list[StageGroup]:
        settings = self.model.settings.encoder
        return [StageGroup((ENCODER,), settings, batch_size=_BATCH_CALLS, max_calls=2 * _BATCH_CALLS)]

    def dtype(self, on_gpu: bool) -> DType:
        """On a CPU, `auto` is float32, so that stored vectors do not depend on which CPU made them."""
        dtype = self.model.settings.dtype_of(ENCODER)
        return "float32" if dtype == "auto" and not on_gpu else dtype

    def load_stages(self, names: tuple[str, ...], hardware: Hardware) -> LoadedStages:
        from triptych.embeddings.encoder import PoolingEncoder
        from triptych.runtime.devices.device import claim, loading_threads

        device = claim(ENCODER, self.dtype(bool(hardware.gpu_memory)), hardware.gpu_memory, hardware.lock_folder)
        with loading_threads():
            encoder = PoolingEncoder(self.model, self.layout, device)
        return LoadedStages({ENCODER: encoder}, device.runtime_info)

    def batch_limits(self, gpu_stages: frozenset[str]) -> BatchLimits:
        replicas = self.model.settings.encoder.replica_limit
        calls = _BATCH_CALLS * replicas
        return BatchLimits(calls, 2 * replicas, {ENCODER: calls}, replicas)

    def download(self) -> Path:
        for module in self.layout.head:
            if module.weight_file and not self.model.has_random_weights:
                self.model.checkpoint.file(module.weight_file)
        return super().download()

    @property
    def kind_name(self) -> str:
        return "rerank" if self.reranks else "embedding"

    @property
    def capabilities(self) -> dict[str, bool]:
        return super().capabilities | {"rerank" if self.reranks else "embeddings": True}


class EmbeddingModel(PoolingModel):
    reranks = False

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        return is_dual_encoder(checkpoint) or (_is_bare_encoder(checkpoint) and saved_as(checkpoint) is not None)

    def load_processor(self, limits: Limits, pages: "PageSource") -> object:
        if not self.model.family_spec.modalities:
            return None
        from triptych.embeddings.images import ImagePreprocessor

        return ImagePreprocessor(self.model, limits)

    def tasks(self, context: TaskContext) -> list[Task]:
        return [EmbedTask(context, self.layout)]

    def example_request(self) -> tuple[str, dict[str, Any]]:
        return "embeddings", {"input": "A red circle."}


class RerankModel(PoolingModel):
    reranks = True

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        if is_classifier(checkpoint):
            return find_family(checkpoint.config) is None
        return _is_bare_encoder(checkpoint) and saved_as(checkpoint) == "CrossEncoder"

    @classmethod
    def resolve(cls, name: str, settings: ModelSettings, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        if is_classifier(checkpoint):
            # transformers leaves the labels out of a config that has its default of two.
            labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
            if labels != 1:
                raise LoadError(f"it is a classifier with {labels} labels, and a reranker gives one score")
        elif saved_as(checkpoint) != "CrossEncoder":
            raise LoadError(f"a reranker is a cross-encoder with one label, and this is {architecture(checkpoint)}")
        return super().resolve(name, settings, checkpoint)

    def tasks(self, context: TaskContext) -> list[Task]:
        return [RerankTask(context, self.layout)]

    def example_request(self) -> tuple[str, dict[str, Any]]:
        return "rerank", {"query": "What is round?", "documents": ["A square.", "A circle."]}


def _is_bare_encoder(checkpoint: Checkpoint) -> bool:
    """A checkpoint that can generate is a chat model, even if it has a modules.json, unless its `kind` says not."""
    name = architecture(checkpoint)
    if find_family(checkpoint.config) or "AutoModelForCausalLM" in (checkpoint.config.get("auto_map") or ()):
        return False
    return name.endswith(_ENCODER_ENDINGS) and not name.endswith(_GENERATIVE_ENDINGS)
