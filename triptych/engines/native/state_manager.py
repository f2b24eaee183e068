"""Allocates the slots of recurrent states, and keeps the prefix cache's snapshots. It holds no tensors.

A state cannot be rewound. So a step also leaves one wherever a request may continue from later: after each token of a
draft, and at a few block boundaries. Those are written straight to slots of their own, and nothing is ever copied.
"""

from collections import OrderedDict

from triptych.engines.native.block_manager import BLOCK_SIZE
from triptych.engines.native.request import Request, StateSlots

# A template may end a prompt with tokens that the next turn's history lacks, such as Qwen's <think>.
_PROMPT_TAIL_TOKENS = 8
# A long prompt also leaves snapshots this far apart, for other questions about the same text.
_SNAPSHOT_INTERVAL = 256 * BLOCK_SIZE


class StateManager:
    """Slots are numbered from 1. Slot 0 is the state before any token."""

    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self._empty = list(range(num_slots, 0, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # snapshots that are not in use, oldest first
        self._ref_counts = [0] * (num_slots + 1)
        self._slot_by_hash: dict[bytes, int] = {}
        self._hash_by_slot: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def can_admit(self) -> bool:
        """A request needs a slot of its own, and may hold a snapshot that was free."""
        return self.num_free >= 2

    def usable_blocks(self, request: Request, num_cached: int) -> int:
        """Of a request's cached blocks, the number up to the last that has a snapshot."""
        return next((n for n in range(num_cached, 0, -1) if request.block_hash(n - 1) in self._slot_by_hash), 0)

    def admit(self, request: Request, num_cached: int) -> None:
        """`num_cached` counts the request's blocks in the prefix cache, of which it has taken the usable ones."""
        source = 0
        if request.num_computed:
            source = self._slot_by_hash[request.block_hash(request.num_computed // BLOCK_SIZE - 1)]
            self._evictable.pop(source, None)
            self._ref_counts[source] += 1
        request.state = StateSlots(self._take(), source, _snapshot_points(request, num_cached * BLOCK_SIZE))

    def plan(self, request: Request, end: int, num_draft: int) -> int:
        """Chooses the slots that a step up to token `end` writes. Returns how many draft tokens after it have one."""
        state = request.state
        assert state
        start = request.num_computed
        num_draft = min(num_draft, self.num_free)
        last = end + num_draft
        state.targets = {index: self._take() for index in range(end, last)}
        points = [point for point in state.snapshot_points if start < point <= last]
        boundary = last - last % BLOCK_SIZE
        if boundary > max(start, request.prompt_length):
            points.append(boundary)
        for point in points:
            if point not in state.targets and self.num_free:
                state.targets[point] = self._take()
        state.targets.setdefault(last, state.own)
        return num_draft

    def advance(self, request: Request) -> None:
        """After a step, makes the state at `num_computed` the request's source, and caches those at boundaries."""
        state = request.state
        assert state
        if state.source != state.own:
            self._drop(state.source)
        state.source = state.targets[request.num_computed]
        for index, slot in sorted(state.targets.items()):
            if slot == state.own:
                continue
            if index <= request.num_computed and index % BLOCK_SIZE == 0:
                self._cache(request, index, slot)
            if slot != state.source:
                self._drop(slot)
        state.targets = {}

    def release(self, request: Request) -> None:
        state = request.state
        assert state
        for slot in {state.own, state.source, *state.targets.values()}:
            self._drop(slot)
        request.state = None

    def _cache(self, request: Request, index: int, slot: int) -> None:
        block_hash = request.block_hash(index // BLOCK_SIZE - 1)
        if block_hash in self._slot_by_hash:
            return
        self._slot_by_hash[block_hash] = slot
        self._hash_by_slot[slot] = block_hash
        if request.state and index > request.prompt_length:
            # An answer keeps only its latest snapshot, or it would push out all the others.
            previous = self._slot_by_hash.get(request.state.answer_snapshot, 0)
            if previous in self._evictable:
                self._evict(previous)
            request.state.answer_snapshot = block_hash

    def _take(self) -> int:
        if not self._empty:
            self._evict(next(iter(self._evictable)))
        slot = self._empty.pop()
        self._ref_counts[slot] = 1
        return slot

    def _drop(self, slot: int) -> None:
        if not slot:
            return
        self._ref_counts[slot] -= 1
        if self._ref_counts[slot]:
            return
        if slot in self._hash_by_slot:
            self._evictable[slot] = None
        else:
            self._empty.append(slot)

    def _evict(self, slot: int) -> None:
        del self._evictable[slot]
        del self._slot_by_hash[self._hash_by_slot.pop(slot)]
        self._empty.append(slot)


def _snapshot_points(request: Request, shared_tokens: int) -> list[int]:
    """The token counts at which other requests are likely to branch off from this one's prompt.

    `shared_tokens` is where this one branches off from an earlier request, such as after a system prompt.
    """
    points = [request.prompt_length - _PROMPT_TAIL_TOKENS, shared_tokens]
    points += range(_SNAPSHOT_INTERVAL, request.prompt_length, _SNAPSHOT_INTERVAL)
    if request.prompt.media:
        points.append(int(request.prompt.media[-1].indices[-1]) + 1)
    return sorted({point - point % BLOCK_SIZE for point in points})
