"""Language and vision-language models: a decoder, and for media an encoder."""

import logging
from typing import TYPE_CHECKING, Any, Self

from triptych.chat.completion import CompletionTask
from triptych.chat.direct_task import DirectChatTask
from triptych.chat.task import ChatTask
from triptych.engines.vllm.whole_family import whole_family
from triptych.errors import LoadError
from triptych.graph.kind import BatchLimits, Hardware, LoadedStages, ModelKind, Stage, StageGroup, Task, TaskContext
from triptych.media.examples import red_circle
from triptych.models.family import Family
from triptych.models.family_choice import FamilyChoice, choose_family
from triptych.models.registry import find_family
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import Limits, ModelSettings

if TYPE_CHECKING:
    from triptych.chat.file_processor import FileProcessor
    from triptych.media.pages.source import PageSource

logger = logging.getLogger("ray.serve")


class ChatModel(ModelKind):
    # How its family was chosen. A remote model has none.
    choice: FamilyChoice | None = None

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        return find_family(checkpoint.config) is not None

    @classmethod
    def resolve(cls, name: str, settings: ModelSettings, checkpoint: Checkpoint) -> Self:
        choice = choose_family(name, settings, checkpoint, whole_family)
        model = choice.model
        if keys := [key for key in settings.changed if key.startswith(("diffusion.", "vae.", "rewrite"))]:
            raise LoadError(f"it makes no images, so it has no use for {', '.join(keys)}")
        if settings.encoder.quantization and not model.has_encoder:
            raise LoadError("it has no encoder stage, and so no use for encoder.quantization")
        if settings.engine == "native" and model.needs_vllm:
            raise LoadError(f"the native engine cannot run {model.needs_vllm}; set engine: vllm")
        kind = cls(model)
        kind.choice = choice
        return kind

    @property
    def groups(self) -> list[StageGroup]:
        settings = self.model.settings
        if not self.model.has_encoder:
            return [decoder_group(settings, ("decoder",))]
        if settings.placement == "together":
            return [decoder_group(settings, ("encoder", "decoder"))]
        return [StageGroup(("encoder",), settings.encoder), decoder_group(settings, ("decoder",))]

    def load_stages(self, names: tuple[str, ...], hardware: Hardware) -> LoadedStages:
        from triptych.runtime.devices.device import claim, loading_threads

        family = Family(self.model)
        stages: dict[str, Stage] = {}
        if "encoder" in names:
            from triptych.chat.encoder import Encoder

            dtype = self.model.settings.dtype_of("encoder")
            device = claim("encoder", dtype, hardware.gpu_memory, hardware.lock_folder)
            with loading_threads():
                encoder = Encoder(family, device)
            encoder.warm_up()
            stages["encoder"] = encoder
        if "decoder" not in names:
            return LoadedStages(stages, device.runtime_info)

        from triptych.chat.colocated_encoder import ColocatedEncoder
        from triptych.chat.decoder import Decoder
        from triptych.chat.whole_decoder import WholeDecoder
        from triptych.engines.choice import open_engine

        engine = open_engine(family, hardware.gpu_memory, hardware.lock_folder, logger.info)
        encodes_in_engine = self.capabilities["vision"] and not self.model.has_encoder
        if hardware.gpu_memory:
            # This replica builds prompts too, on several threads at once.
            family.processor.load_preprocessing()
        colocated = None
        if "encoder" in names:
            row_bytes = family.processor.embedding_width * device.dtype.itemsize
            colocated = ColocatedEncoder(encoder, engine.embedding_bytes, row_bytes)
        stages["decoder"] = (WholeDecoder if encodes_in_engine else Decoder)(family.processor, engine, colocated)
        return LoadedStages(stages, engine.runtime_info, engine.close, engine.runtime_info["engine"] == "vllm")

    def load_processor(self, limits: Limits, pages: "PageSource") -> "FileProcessor":
        from triptych.chat.processor import MediaProcessor

        return MediaProcessor(self.model, limits, pages)

    def tasks(self, context: TaskContext) -> list[Task]:
        # A batch keeps the separate calls, because each of them gives way to live requests.
        is_direct = "decoder" in context.gpu_stages and not context.is_batch
        chat = DirectChatTask(context) if is_direct else ChatTask(context)
        return [chat, CompletionTask(context, is_direct)] if self.model.family_spec.supports_chat else [chat]

    def batch_limits(self, gpu_stages: frozenset[str]) -> BatchLimits:
        return chat_batch_limits(self, gpu_stages)

    def example_request(self) -> tuple[str, dict[str, Any]]:
        content: Any = "Say hello."
        if self.capabilities["vision"] and not self.model.settings.is_remote:
            content = [
                {"type": "image_url", "image_url": {"url": red_circle()}},
                {"type": "text", "text": "What shape and colour is this?"},
            ]
        return "chat/completions", {"max_tokens": 64, "messages": [{"role": "user", "content": content}]}

    @property
    def kind_name(self) -> str:
        return "chat"

    @property
    def capabilities(self) -> dict[str, bool]:
        return super().capabilities | {"completion_chat": self.model.family_spec.supports_chat}


def decoder_group(settings: ModelSettings, stages: tuple[str, ...]) -> StageGroup:
    """The decoder gets a larger share of a GPU than other stages, because it holds the KV cache."""
    batch_size = settings.decoder.max_running
    return StageGroup(
        stages, settings.decoder, gpu_weight=3, batch_size=batch_size, max_calls=2 * batch_size, has_affinity=True
    )


def encoder_capacity(kind: ModelKind, gpu_stages: frozenset[str]) -> int:
    """How many images keep all of a model's encoder replicas busy."""
    replicas = sum(group.settings.replica_limit for group in kind.groups if "encoder" in group.stages)
    return max(replicas * (12 if "encoder" in gpu_stages else 3), 1)


def decoder_capacity(kind: ModelKind) -> int:
    """How many requests fill the batches of all of a model's decoder replicas."""
    decoder = kind.model.settings.decoder
    return decoder.max_running * decoder.replica_limit


def chat_batch_limits(kind: ModelKind, gpu_stages: frozenset[str]) -> BatchLimits:
    """A batch takes a quarter of the encoders' capacity, and three quarters of the decoders'."""
    encoding = max(encoder_capacity(kind, gpu_stages) // 4, 1)
    decoding = max(decoder_capacity(kind) * 3 // 4, 1)
    live_calls = kind.model.settings.decoder.replica_limit
    return BatchLimits(decoding + 2 * encoding, encoding, {"decoder": decoding}, live_calls)
