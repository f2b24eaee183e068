"""What a back end, such as diffusers, gives image generation."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from triptych.graph.kind import Stage, Task, TaskContext
from triptych.imagegen.flow import Images
from triptych.imagegen.types import ImageInputs, ImageParams
from triptych.models.model import Model
from triptych.models.registry import FamilySpec
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import Limits, ModelSettings
from triptych.timing import Timing

if TYPE_CHECKING:
    from triptych.media.pages.source import PageSource
    from triptych.runtime.devices.device import Device
    from triptych.runtime.devices.ranks import Ranks

# Has another model rewrite the prompt, if the request asks for that.
Rewrite = Callable[[ImageParams], Awaitable[ImageParams]]


class ImageBackend(ABC):
    """The ingress holds these, so a subclass imports torch only inside its `load_` methods and `download`."""

    family_spec: ClassVar[FamilySpec] = FamilySpec(supports_chat=False)
    # The stage that makes the denoiser's conditions.
    conditioning_stage: ClassVar[str]
    # The config's keys, or their beginnings, that it has no use for.
    unused_keys: ClassVar[tuple[str, ...]]

    @abstractmethod
    def accepts(self, checkpoint: Checkpoint) -> bool: ...

    @abstractmethod
    def runs_together(self, checkpoint: Checkpoint, settings: ModelSettings) -> bool:
        """Whether all its stages run in one replica. It may refuse settings that do not allow that."""

    @abstractmethod
    def stages(self, model: Model) -> tuple[str, ...]:
        """The last is `diffusion`."""

    @abstractmethod
    def load_stages(
        self, model: Model, names: tuple[str, ...], claim: Callable[[str], "Device"], ranks: "Ranks"
    ) -> dict[str, Stage]:
        """`claim` gives a stage's device."""

    @abstractmethod
    def load_processor(self, model: Model, limits: Limits, pages: "PageSource") -> object: ...

    @abstractmethod
    async def start(
        self, context: TaskContext, params: ImageParams, inputs: ImageInputs, rewrite: Rewrite, timing: Timing
    ) -> Images:
        """Checks and preprocesses a request, and returns the generator of its images."""

    def other_tasks(self, context: TaskContext) -> list[Task]:
        return []

    def download(self, model: Model) -> Path:
        return model.download()
