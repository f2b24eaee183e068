"""A chat model behind an OpenAI-compatible URL. It has no checkpoint, and takes no GPU."""

from dataclasses import replace
from typing import TYPE_CHECKING, Self

from triptych.chat.kind import ChatModel, decoder_group
from triptych.graph.kind import Hardware, LoadedStages, StageGroup
from triptych.models.model import Model
from triptych.models.registry import FamilySpec
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import Limits, ModelSettings

if TYPE_CHECKING:
    from triptych.chat.file_processor import FileProcessor
    from triptych.media.pages.source import PageSource

# The server refuses the media that its model does not take.
REMOTE = FamilySpec(modalities=("image", "video", "audio"))


class RemoteModel(ChatModel):
    @classmethod
    def resolve(cls, name: str, settings: ModelSettings, checkpoint: Checkpoint) -> Self:
        return cls(Model(name, settings, checkpoint, REMOTE))

    @property
    def groups(self) -> list[StageGroup]:
        settings = self.model.settings
        on_cpu = settings.model_copy(update={"decoder": settings.decoder.model_copy(update={"gpus": 0})})
        return [replace(decoder_group(on_cpu, ("decoder",)), has_affinity=False)]

    def load_stages(self, names: tuple[str, ...], hardware: Hardware) -> LoadedStages:
        from triptych.chat.remote.decoder import RemoteDecoder

        return LoadedStages({"decoder": RemoteDecoder(self.model)}, {"engine": "remote"})

    def load_processor(self, limits: Limits, pages: "PageSource") -> "FileProcessor":
        from triptych.chat.remote.processor import RemoteProcessor

        return RemoteProcessor(self.model, limits, pages)
