"""What the planner reads: a traffic file that the operator writes, and profiles that `triptych profile` writes."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
import yaml
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from triptych.settings import Settings
from triptych.settings_file import reading

DAY_SECONDS = 86_400

S = TypeVar("S", bound=Settings)


class Kind(Settings):
    """A typical request. `files` are samples, beside the traffic file, and `options` go into its body as they are."""

    route: Literal["chat", "ocr", "images"] = "chat"
    files: tuple[Path, ...] = ()
    prompt_tokens: PositiveInt = 32
    output_tokens: PositiveInt = 128
    options: dict[str, Any] = {}

    @model_validator(mode="after")
    def _has_its_files(self) -> Self:
        if self.route != "chat" and len(self.files) != (self.route == "ocr"):
            raise ValueError("the route ocr takes one file, and images none")
        return self


class Offer(Settings):
    price: NonNegativeFloat = 1.0
    gpus: PositiveInt = 1024


class Traffic(Settings):
    """`hours` has requests a second by kind. Between its hours, and round midnight, they change evenly."""

    model: str
    kinds: Annotated[dict[str, Kind], Field(min_length=1)]
    hours: Annotated[dict[Annotated[float, Field(ge=0, lt=24)], dict[str, NonNegativeFloat]], Field(min_length=1)]
    p95_seconds: PositiveFloat
    start_seconds: PositiveFloat = 60.0
    accelerators: dict[str, Offer] = {}

    @model_validator(mode="after")
    def _known_kinds(self) -> Self:
        if unknown := {kind for rates in self.hours.values() for kind in rates} - self.kinds.keys():
            raise ValueError(f"hours has {', '.join(sorted(unknown))}, but the kinds are {', '.join(self.kinds)}")
        if not any(rate for rates in self.hours.values() for rate in rates.values()):
            raise ValueError("hours has no requests")
        return self

    def rates(self, times: np.ndarray) -> np.ndarray:
        """[times, kinds]"""
        known = [hour * 3600 for hour in self.hours]
        series = ([rates.get(kind, 0) for rates in self.hours.values()] for kind in self.kinds)
        return np.stack([np.interp(times, known, values, period=DAY_SECONDS) for values in series], axis=1)


class Cost(Settings):
    """A request in a stage, in seconds: its `work` at a full batch, its time `alone`, and of that the `first` part.

    That is the time until its first token, or all of it where nothing streams.
    """

    work: NonNegativeFloat = 0.0
    alone: NonNegativeFloat = 0.0
    first: NonNegativeFloat = 0.0


class Profile(Settings):
    """`stages` has each stage's costs, by kind."""

    format: Literal[1]
    accelerator: str
    stages: dict[str, dict[str, Cost]]


def read(kind: type[S], path: Path) -> S:
    """YAML or JSON. Raises ValueError with a message for the operator."""
    with reading(path, f"{kind.__name__.lower()} file"):
        return kind.model_validate(yaml.safe_load(path.read_bytes()))
