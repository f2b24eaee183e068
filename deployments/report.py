"""What a replica reports to the monitor."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """`failures` is by model, and `counts` add up across replicas. `runtime_info` is the same on all of them."""

    failures: dict[str, str] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    runtime_info: dict[str, str] = field(default_factory=dict)


def work_ms(counts: dict[str, int]) -> int:
    """A stage's work is its busy time, unless it reports `work_ms`. A decoder does, as it can be busy and not full."""
    return counts.get("work_ms", counts.get("busy_ms", 0))
