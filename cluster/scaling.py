"""How many replicas each stage should have. `decide` is a pure function, which Serve and the planner both call."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field, NonNegativeFloat

from cluster.pools import fits
from triptych.settings import Settings

# A replica that exists keeps its GPUs until another stage needs them this much more.
_INCUMBENCY = 1.25
# A replica is let go only if the others are left this much of one to spare, and none was needed for this many starts.
_MARGIN, _STARTS_HELD = 0.25, 4
# A longer one was a wait for a GPU or a first download, and says nothing of the next.
_LONGEST_START = 600.0


class Autoscaling(Settings):
    target_load: Annotated[float, Field(gt=0, le=1)] = 0.8
    hold_seconds: NonNegativeFloat = 60.0
    idle_seconds: NonNegativeFloat = 300.0


@dataclass(frozen=True)
class Stage:
    """A deployment as it is now. Work is in seconds of one replica at a full batch."""

    least: int
    most: int
    target: int
    running: int
    pool: str = ""
    gpus: float = 0.0  # of each replica
    rules: Autoscaling = Autoscaling()  # noqa: RUF009 (it is frozen)
    load: float = 0.0  # work done a second
    calls: float = 0.0  # in its replicas
    queued_seconds: float = 0.0  # the work that those have yet to begin
    waiting: float = 0.0  # calls that wait for a replica, or are still in earlier stages
    call_seconds: float = 0.0  # a recent call's work, or 0 if no replica knows

    @property
    def in_use(self) -> bool:
        return self.calls + self.waiting > 0


@dataclass(frozen=True)
class Memory:
    """What `decide` keeps of a stage between calls. Times are on its caller's clock."""

    at: float
    backlog: float = 0.0
    arriving: float = 0.0  # work a second
    call_seconds: float = 0.0
    start_seconds: float = 30.0  # from asking for a replica until it ran, the last time
    asked: tuple[float, int] | None = None  # when the target rose above the replicas, and how many there were
    used_at: float = -math.inf
    phase: tuple[bool, bool] = (False, False)  # whether it has a running replica, and whether it lacks one
    phase_since: float = -math.inf
    peaks: tuple[tuple[float, int], ...] = ()  # replicas that were worth keeping, and when: the most and oldest first


def decide(
    now: float, stages: dict[str, Stage], pools: dict[str, int], before: dict[str, Memory]
) -> tuple[dict[str, int], dict[str, Memory]]:
    """Each stage's new target, and what to pass as `before` the next time. A stage in no pool has no budget."""
    memories, needs, targets = {}, {}, {}
    for name, stage in stages.items():
        memory = _observe(now, stage, before.get(name) or _first_look(now, stage))
        needs[name] = _need(stage, memory)
        targets[name], memories[name] = _wish(now, stage, memory, needs[name])
    for pool, size in pools.items():
        members = {name: stage for name, stage in stages.items() if stage.gpus and stage.pool == pool}
        if not _fit(members, targets, size):
            claims = sorted(
                (_claim(now, stage, memories[name], needs[name], replica), name)
                for name, stage in members.items()
                for replica in range(stage.least, targets[name])
            )
            targets |= _grant(members, {n: s.least for n, s in members.items()}, [name for _, name in claims], size)
        # GPUs are taken only once their last holder has been told to go, which Serve may delay.
        held = {name: max(stage.target, stage.running) for name, stage in members.items()}
        if not _fit(members, {name: max(held[name], targets[name]) for name in members}, size):
            more = [name for name in members for _ in range(held[name], targets[name])]
            targets |= {name: min(targets[name], n) for name, n in _grant(members, held, more, size).items()}
    return targets, memories


def _first_look(now: float, stage: Stage) -> Memory:
    """Serve forgets a policy's state when it restarts or rebuilds, so replicas that exist count as needed."""
    backlog, used_at = stage.queued_seconds + stage.waiting * stage.call_seconds, now if stage.target else -math.inf
    return Memory(now, backlog, stage.load, used_at=used_at, peaks=((now, stage.target),))


def _observe(now: float, stage: Stage, memory: Memory) -> Memory:
    call_seconds, start_seconds, asked = stage.call_seconds or memory.call_seconds, memory.start_seconds, memory.asked
    if asked and stage.running > asked[1]:
        start_seconds, asked = min(now - asked[0], _LONGEST_START), (asked[0], stage.most)
    if stage.running >= stage.target:
        asked = None
    elif not asked:
        asked = (memory.at, stage.running)
    # What arrives is what is done, and what the backlog grows by. A slower start calls for a longer look.
    backlog, elapsed = stage.queued_seconds + stage.waiting * call_seconds, now - memory.at
    arrived = stage.load * elapsed + backlog - memory.backlog
    window = min(max(start_seconds / 2, 5), 30)
    phase = (stage.running > 0, not stage.target and stage.in_use)
    return replace(
        memory,
        at=now,
        backlog=backlog,
        arriving=(memory.arriving * window + arrived) / (window + elapsed),
        call_seconds=call_seconds,
        start_seconds=start_seconds,
        asked=asked,
        used_at=now if stage.in_use else memory.used_at,
        phase=phase,
        phase_since=memory.phase_since if phase == memory.phase else now,
    )


def _need(stage: Stage, memory: Memory) -> float:
    """Replicas for the work that arrives, and for the backlog that will be left by the time that new ones run."""
    arriving = max(memory.arriving, 0)
    left = max(memory.backlog + (arriving - stage.running) * memory.start_seconds, 0)
    # Every request is late while there is a backlog, so it is worth more replicas than will be kept.
    need = arriving / stage.rules.target_load + left / max(memory.start_seconds / 2, 15)
    # One long call cannot use two replicas.
    return min(need, max((stage.calls + stage.waiting) // stage.rules.target_load, 1, stage.target))


def _wish(now: float, stage: Stage, memory: Memory, need: float) -> tuple[int, Memory]:
    """It grows at once. It shrinks to the most that it has needed lately, since a replica is slow to get back."""
    keep, hold = math.ceil(need + _MARGIN), _hold(stage, memory)
    peaks = (*(peak for peak in memory.peaks if peak[1] > keep and now - peak[0] < hold), (now, keep))
    wish = max(math.ceil(need), min(peaks[0][1], stage.target), 1)
    if not (stage.in_use or (stage.target and now - memory.used_at < stage.rules.idle_seconds)):
        wish = 0
    return min(max(wish, stage.least), stage.most), replace(memory, peaks=peaks)


def _hold(stage: Stage, memory: Memory) -> float:
    return stage.rules.hold_seconds and max(stage.rules.hold_seconds, _STARTS_HELD * memory.start_seconds)


def _claim(now: float, stage: Stage, memory: Memory, need: float, replica: int) -> tuple[int, float]:
    """The lowest goes first. Where even the first replicas do not all fit, their stages take turns."""
    if replica:
        return 3, -need / replica * (_INCUMBENCY if replica < stage.target else 1)
    if not stage.target:
        return 1, memory.phase_since
    turn = max(stage.rules.hold_seconds, memory.start_seconds)
    if stage.in_use and (not stage.running or now - memory.phase_since < turn):
        return 0, memory.phase_since
    return 2 if now - memory.used_at < turn else 4, -memory.used_at


def _grant(stages: dict[str, Stage], counts: dict[str, int], claims: list[str], size: int) -> dict[str, int]:
    """A replica for each claim in turn, where there is room."""
    counts, refused = dict(counts), set()
    for name in claims:
        if name not in refused and _fit(stages, counts | {name: counts[name] + 1}, size):
            counts[name] += 1
        else:
            refused.add(name)
    return counts


def _fit(stages: dict[str, Stage], counts: dict[str, int], size: int) -> bool:
    replicas: Counter[float] = Counter()
    for name, stage in stages.items():
        replicas[stage.gpus] += counts[name]
    return fits(replicas, size)
