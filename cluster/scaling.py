"""How many replicas each stage should have. `decide` is a pure function, which Serve and the planner both call."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field, NonNegativeFloat

from cluster.pools import fits
from triptych.settings import Settings

# A replica that exists keeps its GPUs until another stage needs them this much more.
_INCUMBENT_ADVANTAGE = 1.25
# A replica is stopped only if the others then have this share of one replica to spare.
_SPARE_REPLICA = 0.25
# Replicas are held for at least this many times the time that one takes to start.
_HOLD_IN_START_TIMES = 0.5
# No running replica is stopped while each has more work waiting than this.
_BACKLOG_SECONDS = 1.0
# Without a `target_load`, a few replicas run at the first load. Many run at the second, as their queues even out.
LOAD_OF_FEW = 0.8
_LOAD_OF_MANY = 0.94
# The rate of arrivals is averaged over a window, and that average again over two windows.
_WINDOW_IN_START_TIMES = 1 / 12
_MIN_WINDOW_SECONDS = 5.0
_MAX_WINDOW_OF_FEW_SECONDS = 30.0
# The two averages differ by chance, by about the root of the calls in a window. A change must be this much more.
_NOISE_MARGIN = 1.5
# A rise is extended this many start times ahead, since it is noticed late and new replicas must also catch up.
_RISE_IN_START_TIMES = 3
# That adds at most this many times the present work.
_MAX_GROWTH = 1.2
# What a queue shows of a replica's capacity is learned over the first time, and forgotten over the second.
_CAPACITY_WINDOW_SECONDS = 2
_CAPACITY_MEMORY_SECONDS = 7 * 86_400
# A longer start was a wait for a GPU or a first download, and does not predict the next.
_MAX_START_SECONDS = 600.0


class Autoscaling(Settings):
    target_load: Annotated[float, Field(gt=0, le=1)] | None = None
    hold_seconds: NonNegativeFloat = 60.0
    idle_seconds: NonNegativeFloat = 300.0


@dataclass(frozen=True)
class StageState:
    """A deployment as it is now. Work is in seconds of one replica at a full batch."""

    min_replicas: int
    max_replicas: int
    target: int
    running: int
    pool: str = ""
    gpus: float = 0.0  # of each replica
    rules: Autoscaling = Autoscaling()  # noqa: RUF009 (it is frozen)
    load: float = 0.0  # work done a second
    calls: float = 0.0  # calls that its replicas have accepted
    queued_seconds: float = 0.0  # the work of those calls that has not begun
    waiting: float = 0.0  # calls that wait for a replica, or are still in earlier stages
    call_seconds: float = 0.0  # a recent call's work, or 0 if no replica knows
    shares_gpu: bool = False  # Its replicas sleep when others need their GPU's memory.
    evicted: int = 0  # sleeping replicas whose weights no longer fit in host memory
    gpu_idle_seconds: float = math.inf  # since any replica on one of its shared GPUs had a call

    @property
    def in_use(self) -> bool:
        return self.calls + self.waiting > 0


@dataclass(frozen=True)
class StageHistory:
    """What `decide` keeps of a stage between calls. Times are on its caller's clock."""

    observed_at: float
    backlog: float = 0.0  # seconds of work
    arrival_rate: float = 0.0  # work a second
    usual_rate: float = 0.0  # the same, averaged over a longer time
    capacity: float = 1.0  # the load that a replica reports when it can do no more
    call_seconds: float = 0.0
    start_seconds: float = 30.0  # from asking for a replica until it ran, the last time
    scale_up: tuple[float, int] | None = None  # when the target rose above the replicas, and how many were running
    used_at: float = -math.inf
    phase: tuple[bool, bool] = (False, False)  # whether a replica runs, and whether calls wait with none asked for
    phase_since: float = -math.inf
    peaks: tuple[tuple[float, int], ...] = ()  # when how many replicas were needed, the highest and oldest first


def decide(
    now: float, stages: dict[str, StageState], pools: dict[str, int], previous: dict[str, StageHistory]
) -> tuple[dict[str, int], dict[str, StageHistory]]:
    """Returns each stage's new target, and what to pass as `previous` next time. A stage in no pool has no budget."""
    histories = {}
    needs = {}
    targets = {}
    for name, stage in stages.items():
        history = _observe(now, stage, previous.get(name) or _initial_history(now, stage))
        lasting, needs[name] = _replicas_needed(stage, history)
        target, histories[name] = _held_target(now, stage, history, lasting, needs[name])
        if _can_end(now, stage, history):
            target = 0
        targets[name] = min(max(target, stage.min_replicas), stage.max_replicas)
    for pool, size in pools.items():
        members = {name: stage for name, stage in stages.items() if stage.gpus and stage.pool == pool}
        if not _fit(members, targets, size):
            claims = sorted(
                (_priority(now, stage, histories[name], needs[name], replica), name)
                for name, stage in members.items()
                for replica in range(stage.min_replicas, targets[name])
            )
            minimums = {name: stage.min_replicas for name, stage in members.items()}
            targets |= _grant(members, minimums, [name for _, name in claims], size)
        # GPUs are taken only once their last holder has been told to stop, which Serve may delay.
        held = {name: max(stage.target, stage.running) for name, stage in members.items()}
        if not _fit(members, {name: max(held[name], targets[name]) for name in members}, size):
            additions = [name for name in members for _ in range(held[name], targets[name])]
            granted = _grant(members, held, additions, size)
            targets |= {name: min(targets[name], count) for name, count in granted.items()}
    return targets, histories


def _initial_history(now: float, stage: StageState) -> StageHistory:
    """Serve forgets a policy's state when it restarts or rebuilds, so replicas that exist count as needed."""
    backlog = stage.queued_seconds + stage.waiting * stage.call_seconds
    used_at = now if stage.target else -math.inf
    return StageHistory(now, backlog, stage.load, stage.load, used_at=used_at, peaks=((now, stage.target),))


def _observe(now: float, stage: StageState, history: StageHistory) -> StageHistory:
    start_seconds = history.start_seconds
    scale_up = history.scale_up
    if scale_up:
        asked_at, running_then = scale_up
        if stage.running > running_then:
            start_seconds = min(now - asked_at, _MAX_START_SECONDS)
            scale_up = (asked_at, stage.max_replicas)  # Only the first new replica is timed.
    if stage.running >= stage.target:
        scale_up = None
    elif not scale_up:
        scale_up = (history.observed_at, stage.running)

    call_seconds = stage.call_seconds or history.call_seconds
    backlog = stage.queued_seconds + stage.waiting * call_seconds
    elapsed = now - history.observed_at
    # The work that arrived is the work that was done, plus the growth of the backlog.
    arrived = stage.load * elapsed + backlog - history.backlog
    window = _window(stage, start_seconds)
    arrival_rate = (history.arrival_rate * window + arrived) / (window + elapsed)
    phase = (stage.running > 0, not stage.target and stage.in_use)
    return replace(
        history,
        observed_at=now,
        backlog=backlog,
        arrival_rate=arrival_rate,
        usual_rate=_average(history.usual_rate, arrival_rate, elapsed, 2 * window),
        capacity=_capacity(stage, history.capacity, elapsed),
        call_seconds=call_seconds,
        start_seconds=start_seconds,
        scale_up=scale_up,
        used_at=now if stage.in_use else history.used_at,
        phase=phase,
        phase_since=history.phase_since if phase == history.phase else now,
    )


def _window(stage: StageState, start_seconds: float) -> float:
    """A stage averages its arrivals over a longer time if it is slow to start, or so small that they are uneven."""
    of_few = min(start_seconds / 2, _MAX_WINDOW_OF_FEW_SECONDS) / max(stage.running, 1)
    return max(of_few, start_seconds * _WINDOW_IN_START_TIMES, _MIN_WINDOW_SECONDS)


def _average(average: float, value: float, elapsed: float, window: float) -> float:
    return (average * window + value * elapsed) / (window + elapsed)


def _capacity(stage: StageState, capacity: float, elapsed: float) -> float:
    """A measured load can be too low. Replicas that all have a queue are full, whatever load they report."""
    if not stage.running or stage.shares_gpu:
        return capacity
    load = stage.load / stage.running
    if stage.queued_seconds > stage.running * 2 * stage.call_seconds or load > capacity:
        return _average(capacity, min(max(load, LOAD_OF_FEW), 1), elapsed, _CAPACITY_WINDOW_SECONDS)
    return _average(capacity, 1, elapsed, _CAPACITY_MEMORY_SECONDS)


def _replicas_needed(stage: StageState, history: StageHistory) -> tuple[float, float]:
    """Returns the replicas for the work that arrives, and those with the ones for a rise and a backlog."""
    window = _window(stage, history.start_seconds)
    usual_rate = max(history.usual_rate, 0)
    noise = _NOISE_MARGIN * math.sqrt(usual_rate * history.call_seconds / window)
    change = history.arrival_rate - usual_rate
    rise = max(change - noise, 0)
    rate = max(usual_rate + rise + min(change + noise, 0), 0)
    if stage.rules.target_load:
        lasting = rate / stage.rules.target_load
    else:
        work = rate / history.capacity
        lasting = min(rate / LOAD_OF_FEW, max(work / _LOAD_OF_MANY, work + 2 * _SPARE_REPLICA))
    slope = rise / (2 * window)
    growth = math.floor(min(slope * _RISE_IN_START_TIMES * history.start_seconds, _MAX_GROWTH * rate))
    future_backlog = max(history.backlog + (rate - stage.running) * history.start_seconds, 0)
    # Every request is late while there is a backlog, so clearing it is worth more replicas than will be kept.
    needed = lasting + growth + future_backlog / max(history.start_seconds, 15)
    # One long call cannot use two replicas.
    usable = max((stage.calls + stage.waiting) // (stage.rules.target_load or LOAD_OF_FEW), 1, stage.target)
    return min(lasting, usable), min(needed, usable)


def _held_target(
    now: float, stage: StageState, history: StageHistory, lasting: float, needed: float
) -> tuple[int, StageHistory]:
    """The target rises at once. It falls only to the recent peak of lasting work, as a replica is slow to get back."""
    worth_keeping = math.ceil(lasting + _SPARE_REPLICA)
    hold = stage.rules.hold_seconds
    if hold:
        hold = max(hold, _HOLD_IN_START_TIMES * history.start_seconds)
    peaks = [(time, count) for time, count in history.peaks if count > worth_keeping and now - time < hold]
    peaks.append((now, worth_keeping))
    _, recent_peak = peaks[0]
    if history.backlog > stage.running * max(2 * history.call_seconds, _BACKLOG_SECONDS):
        recent_peak = max(recent_peak, stage.running)  # Replicas that were started for a backlog stay to clear it.
    return max(math.ceil(needed), min(recent_peak, stage.target), 1), replace(history, peaks=tuple(peaks))


def _can_end(now: float, stage: StageState, history: StageHistory) -> bool:
    """Whether the stage should have no replica. A sleeper costs nothing while others keep its GPU in use."""
    if stage.in_use:
        return False
    if stage.evicted or not stage.target:
        return True
    return min(now - history.used_at, stage.gpu_idle_seconds) >= stage.rules.idle_seconds


def _priority(now: float, stage: StageState, history: StageHistory, needed: float, replica: int) -> tuple[int, float]:
    """Ranks a stage's replica number `replica` in a full pool, the lowest first.

    Where not even the stages' first replicas all fit, each stage holds its GPUs for a time slice.
    """
    if replica:
        advantage = _INCUMBENT_ADVANTAGE if replica < stage.target else 1
        return 3, -needed / replica * advantage
    if not stage.target:
        return 1, history.phase_since  # It waits for a first replica.
    time_slice = max(stage.rules.hold_seconds, history.start_seconds)
    if stage.in_use and (not stage.running or now - history.phase_since < time_slice):
        return 0, history.phase_since  # Its time slice has not ended.
    is_idle = now - history.used_at >= time_slice
    return 4 if is_idle else 2, -history.used_at


def _grant(stages: dict[str, StageState], counts: dict[str, int], claims: list[str], size: int) -> dict[str, int]:
    """Adds a replica to `counts` for each claim that still fits the pool, in order."""
    counts = dict(counts)
    refused = set()
    for name in claims:
        if name not in refused and _fit(stages, counts | {name: counts[name] + 1}, size):
            counts[name] += 1
        else:
            refused.add(name)
    return counts


def _fit(stages: dict[str, StageState], counts: dict[str, int], size: int) -> bool:
    replicas: Counter[float] = Counter()
    for name, stage in stages.items():
        replicas[stage.gpus] += counts[name]
    return fits(replicas, size)
