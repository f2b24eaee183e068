"""What a comparison has measured."""

from dataclasses import dataclass, field

from graphs.compare.agreement import Agreement
from triptych.text.page import Page


@dataclass(frozen=True)
class Result:
    """One parser's reading of one page."""

    page: Page
    seconds: float
    agreement: Agreement | None


@dataclass
class ComparedPage:
    """`layer` is the page as `mode: text` reads it, with its image. `results` has one entry for each parser."""

    path: str
    layer: Page
    results: list[Result] = field(default_factory=list)


@dataclass(frozen=True)
class Parser:
    name: str
    description: str
    load_seconds: float
