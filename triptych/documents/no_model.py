"""What stands in for a parser where only the text layer is read, so that no model is looked up or loaded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from triptych.graph.kind import Hardware, LoadedStages, ModelKind, StageGroup, Task, TaskContext
from triptych.models.model import Model
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.settings import Limits, ModelSettings
from triptych.text.dialect import BaseDialect

if TYPE_CHECKING:
    from triptych.media.pages.source import PageSource

_NAME = "text-layer"


@dataclass(frozen=True)
class _PagesOnly:
    pages: "PageSource"
    dialect: BaseDialect | None = None


class NoModel(ModelKind):
    """It has the `media` stage, and no other."""

    def __init__(self) -> None:
        super().__init__(Model(_NAME, ModelSettings(source=_NAME), Checkpoint(_NAME, False, "", {})))

    @property
    def groups(self) -> list[StageGroup]:
        return []

    def load_stages(self, names: tuple[str, ...], hardware: Hardware) -> LoadedStages:
        return LoadedStages({})

    def load_processor(self, limits: Limits, pages: "PageSource") -> _PagesOnly:
        return _PagesOnly(pages)

    def tasks(self, context: TaskContext) -> list[Task]:
        return []
