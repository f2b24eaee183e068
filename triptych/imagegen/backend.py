"""What a back end, such as diffusers, gives image generation."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from triptych.graph.kind import Stage, Task, TaskContext
from triptych.imagegen.flow import ImageStream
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

# Returns the parameters with the prompt rewritten by another model, or unchanged if no rewrite was asked for.
Rewrite = Callable[[ImageParams], Awaitable[ImageParams]]


class ImageBackend(ABC):
    """The ingress holds these, so a subclass imports torch only inside its `load_` methods and `download`."""

    family_spec: ClassVar[FamilySpec] = FamilySpec(supports_chat=False)
    # The stage that makes the denoiser's conditions.
    conditioning_stage: ClassVar[str]
    # Prefixes of the config keys that the back end has no use for, which are refused.
    unused_keys: ClassVar[tuple[str, ...]]

    @abstractmethod
    def accepts(self, checkpoint: Checkpoint) -> bool: ...

    @abstractmethod
    def runs_together(self, checkpoint: Checkpoint, settings: ModelSettings) -> bool:
        """Whether all its stages run in one replica. It may refuse settings that do not allow that."""

    @abstractmethod
    def stages(self, model: Model) -> tuple[str, ...]:
        """The names of the model's stages. The last is `diffusion`."""

    @abstractmethod
    def load_stages(
        self, model: Model, names: tuple[str, ...], claim: Callable[[str], "Device"], ranks: "Ranks"
    ) -> dict[str, Stage]:
        """`claim` returns the device for a stage's name."""

    @abstractmethod
    def load_processor(self, model: Model, limits: Limits, pages: "PageSource") -> object: ...

    @abstractmethod
    async def start(
        self, context: TaskContext, params: ImageParams, inputs: ImageInputs, rewrite: Rewrite, timing: Timing
    ) -> ImageStream:
        """Checks and preprocesses a request, and returns the generator of its images."""

    def other_tasks(self, context: TaskContext) -> list[Task]:
        """What the model does beside making images, such as chat."""
        return []

    def download(self, model: Model) -> Path:
        return model.download()
