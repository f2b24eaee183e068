"""What a replica says of itself."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """`failures` is by model, and `counts` add up across replicas. `runtime_info` are the same on all of them."""

    failures: dict[str, str] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    runtime_info: dict[str, str] = field(default_factory=dict)


def work_ms(counts: dict[str, int]) -> int:
    """Only a decoder can be busy and yet have room."""
    return counts.get("work_ms", counts.get("busy_ms", 0))
