"""Chooses the tokens of the next step: continuous batching, chunked prefill and pre-emption. It holds no tensors."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from triptych.engines.native.block_manager import BLOCK_SIZE, BlockManager, blocks_for
from triptych.engines.native.request import Request
from triptych.engines.native.state_manager import StateManager

# For this many steps after a live or a short request has run, more are expected. Meanwhile, background prompts and
# long prompts run in smaller chunks.
_EXPECT_MORE_STEPS = 1000
# A chunk attends to all the tokens before it. Once those would fill this many steps, the chunk is halved, and then
# halved again. For an 8B model, that keeps a step within about 1.5 times the duration of a prompt's first.
_HALF_CHUNK_AFTER_STEPS = 4
_QUARTER_CHUNK_AFTER_STEPS = 8


class Work(NamedTuple):
    """One request's part of a step: its tokens from `start` to before `end`.

    Any past its own are its draft, or in multi-step decoding the tokens that its earlier steps will sample.
    """

    request: Request
    start: int
    end: int

    @property
    def num_samples(self) -> int:
        """The number of its last rows that sample a token. It is 0 for a chunk in the middle of a prompt."""
        return max(self.end - len(self.request.tokens) - self.request.num_discarded + 1, 0)

    @property
    def token_ids(self) -> list[int]:
        return self.request.tokens[self.start : self.end] + self.request.draft[: max(self.num_samples - 1, 0)]


class Scheduler:
    """First come, first served, except that short prompts may use half of each step to overtake long ones.

    `waiting` and `running` are in order of arrival, with background requests after the live ones. The last running
    request is always the first to be pre-empted, so a request never loses its blocks to one that overtook it.
    Each request must fit the KV cache on its own, so that the first can always continue.
    """

    def __init__(
        self, block_manager: BlockManager, max_running: int, step_tokens: int, state_manager: StateManager | None = None
    ) -> None:
        self.block_manager = block_manager
        self.state_manager = state_manager  # Only a network with recurrent layers has one.
        self._max_running = max_running
        self._step_tokens = step_tokens
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0
        self.steps = self.drafted = self.accepted = self.generated = 0
        self._arrivals = 0
        # Each of these counts down the steps for which such requests are still expected.
        self._live_requests_expected = 0
        self._short_requests_expected = 0
        # Only a GPU has large steps. There a prefill is slow to launch however small it is, so its chunks are larger.
        self._small_chunk_tokens = step_tokens // (2 if step_tokens >= 2048 else 4)

    def add(self, request: Request) -> None:
        request.arrival = self._arrivals
        self._arrivals += 1
        insort(self.waiting, request, key=_priority)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._release(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def resize(self, num_blocks: int) -> None:
        """Pre-empts the requests that hold a block past the KV cache's new size. With 0, no snapshot stays either."""
        for request in [request for request in self.running if max(request.block_table) > num_blocks]:
            self._preempt(request)
        self.block_manager.resize(num_blocks)
        if self.state_manager and not num_blocks:
            self.state_manager = StateManager(self.state_manager.num_slots)

    def schedule(self) -> list[Work]:
        """Live requests go first, then background ones, and drafts get what is left."""
        ends: dict[Request, int] = {}  # where each scheduled request's work ends
        budget = self._schedule_class(ends, self._step_tokens, background=False)
        self._live_requests_expected = _EXPECT_MORE_STEPS if ends else max(self._live_requests_expected - 1, 0)
        has_short = any(request.prompt_length <= self._step_tokens for request in ends)
        self._short_requests_expected = _EXPECT_MORE_STEPS if has_short else max(self._short_requests_expected - 1, 0)
        if len(ends) == _count_live(self.running):
            budget = self._schedule_background(ends, budget)
        works = [Work(request, request.num_computed, ends[request]) for request in self.running if request in ends]
        for index, (request, start, end) in enumerate(works):
            num_draft = 0
            if request.draft and end == len(request.tokens):
                num_draft = self._allocate_ahead(request, min(len(request.draft), budget))
            if self.state_manager:
                num_draft = self.state_manager.plan(request, end, num_draft)
            if num_draft:
                works[index] = Work(request, start, end + num_draft)
                budget -= num_draft
        return works

    def add_steps(self, works: list[Work], num_steps: int) -> list[Work]:
        """Extends the works of a decoding step to `num_steps`. One that lacks the tokens or free blocks gets fewer."""
        return [
            Work(request, start, end + self._allocate_ahead(request, num_steps - 1)) for request, start, end in works
        ]

    def record(self, works: list[Work], tokens: list[int]) -> list[range]:
        """Records a token for each row that sampled. Returns, for each work, the rows that became output.

        A request that has ended since its work was scheduled holds no blocks, and gets nothing.
        """
        accepted_rows = []
        row = 0
        for work in works:
            request = work.request
            num_samples = work.num_samples
            count = 0
            # A row's token is accepted if all the draft tokens before it were right.
            while count < num_samples and request.block_table and not request.finish_reason:
                if count and request.draft[count - 1] != request.tokens[-1]:
                    break
                request.append(tokens[row + count])
                count += 1
            accepted_rows.append(range(row, row + count))
            row += num_samples
            if request.block_table:
                self._advance(work, num_samples, count)
                if request.finish_reason:
                    self._release(request)
        return accepted_rows

    def record_placeholders(self, works: list[Work]) -> list[range]:
        """Like `record`, before the tokens are known, so that the next step can be scheduled while this one runs.

        Each request gets a placeholder `~row` for each token, until `resolve_placeholders`. No work may have a draft.
        """
        accepted_rows = []
        row = 0
        for work in works:
            request = work.request
            num_samples = work.num_samples
            accepted_rows.append(range(row, row + (num_samples if request.block_table else 0)))
            row += num_samples
            if request.block_table:
                request.tokens += [~sampling_row for sampling_row in accepted_rows[-1]]
                request.num_placeholders = num_samples
                self._advance(work, num_samples, num_samples)
                if request.num_generated >= request.sampling.max_tokens:
                    self._release(request)
        return accepted_rows

    def resolve_placeholders(self, works: list[Work], accepted_rows: list[range], tokens: list[int]) -> list[range]:
        """Returns `accepted_rows`, less any rows that follow a stop token."""
        kept_rows = []
        for (request, start, _), rows in zip(works, accepted_rows, strict=True):
            del request.tokens[len(request.tokens) - len(rows) :]
            request.num_placeholders = 0
            count = 0
            while count < len(rows) and not request.finish_reason:
                request.append(tokens[rows[count]])
                count += 1
            kept_rows.append(rows[:count])
            if count < len(rows):
                request.num_discarded = len(rows) - count
                self.steps -= request.num_discarded
                self.generated -= request.num_discarded
            if len(rows) > 1:
                self._cache_blocks(request, start)
            if rows and request.finish_reason:
                self.remove(request)
        return kept_rows

    def _advance(self, work: Work, num_samples: int, count: int) -> None:
        """Moves a request past its work, of whose sampling rows `count` became output."""
        request = work.request
        request.num_computed = work.end - (num_samples - count)
        if num_samples:
            num_steps = 1 if request.draft else num_samples
            self.steps += num_steps
            self.generated += count
            self.drafted += num_samples - num_steps
            self.accepted += count - num_steps
        request.draft = []
        self._cache_blocks(request, work.start)
        if self.state_manager:
            self.state_manager.advance(request)

    def _cache_blocks(self, request: Request, start: int) -> None:
        """Adds the blocks that have filled since token `start` to the prefix cache, once their tokens are known."""
        end = min(request.num_computed, len(request.tokens) - request.num_placeholders)
        for block in range(start // BLOCK_SIZE, end // BLOCK_SIZE):
            self.block_manager.cache_full_block(request.block_table[block], request.block_hash(block))

    def _schedule_background(self, ends: dict[Request, int], budget: int) -> int:
        """Background requests decode freely, but their prefill must not slow live ones. Returns the budget left."""
        if any(end - request.num_computed > 1 for request, end in ends.items()):
            prefill_tokens = 0
        elif self._live_requests_expected:
            prefill_tokens = self._small_chunk_tokens
        else:
            prefill_tokens = self._step_tokens
        allowed = min(budget, len(self.running) - len(ends) + prefill_tokens)
        unused = self._schedule_class(ends, allowed, background=True)
        return budget - allowed + unused

    def _schedule_class(self, ends: dict[Request, int], budget: int, background: bool) -> int:
        """Schedules the live or the background requests, and returns what is left of the budget."""
        prompts = []
        for request in [request for request in self.running if request.background == background]:
            if len(request.tokens) - request.num_computed > 1:
                prompts.append(request)
            elif budget and request.block_table and self._allocate_next_token(request):
                ends[request] = len(request.tokens)
                budget -= 1
        prompts = [request for request in prompts if request.block_table]
        prompts += [request for request in self.waiting if request.background == background]
        prompts.sort(key=_priority)
        # Short prompts get up to half of the budget first, and then all prompts share the rest in order of arrival.
        short = _overtakers(prompts)
        reserved = budget - budget // 2
        budget = reserved + self._schedule_prefills(ends, short, budget // 2)
        budget = self._schedule_prefills(ends, prompts, budget)
        # If the oldest prompt is waiting for blocks, the short ones get its half too.
        return self._schedule_prefills(ends, short, budget)

    def _schedule_prefills(self, ends: dict[Request, int], prompts: list[Request], budget: int) -> int:
        """Schedules prompts in the given order, and returns what is left of the budget."""
        admitting = True
        for request in prompts:
            if budget <= 0:
                break
            if not request.block_table:
                admitting = admitting and self._admit(request, ends)
                if not admitting:
                    continue
            start = ends.get(request, request.num_computed)
            cost = self._token_cost(start)
            end = request.chunk_end(min(len(request.tokens), start + max(budget // cost, 1)))
            ends[request] = end
            budget -= (end - start) * cost
            if end < len(request.tokens):
                return 0
        return max(budget, 0)

    def _token_cost(self, position: int) -> int:
        """How much of a step's budget a prompt token takes. Quarter chunks underuse a GPU, so they are rare."""
        if position >= _QUARTER_CHUNK_AFTER_STEPS * self._step_tokens and self._short_requests_expected:
            return 4
        return 2 if position >= _HALF_CHUNK_AFTER_STEPS * self._step_tokens else 1

    def _allocate_ahead(self, request: Request, wanted: int) -> int:
        """Returns how many tokens past its own can run. They get only free blocks, and pre-empt no request."""
        count = min(wanted, request.sampling.max_tokens - request.num_generated - 1)
        missing = blocks_for(len(request.tokens) + count) - len(request.block_table)
        if missing > 0:
            request.block_table += self.block_manager.allocate([], missing) or []
        return min(count, len(request.block_table) * BLOCK_SIZE - len(request.tokens))

    def _allocate_next_token(self, request: Request) -> bool:
        """Pre-empts the newest requests until the next token has a slot. Returns False if this one is pre-empted."""
        while len(request.block_table) < blocks_for(len(request.tokens)):
            blocks = self.block_manager.allocate([], 1)
            if blocks:
                request.block_table += blocks
            elif self._preempt(self.running[-1]) is request:
                return False
        return True

    def _preempt(self, request: Request) -> Request:
        self._release(request)
        insort(self.waiting, request, key=_priority)
        self.preemptions += 1
        return request

    def _admit(self, request: Request, ends: dict[Request, int]) -> bool:
        """Gives a waiting request the blocks for its whole prompt. Those that it pre-empts are removed from `ends`."""
        oldest = self.waiting[0]
        if request.background != oldest.background:
            return False
        # A request that overtakes leaves a place in the batch for the oldest.
        max_running = self._max_running if request is oldest else self._max_running - 1
        if _count_live(self.running) >= max_running:
            return False
        states = self.state_manager
        while True:
            has_batch_slot = len(self.running) < max_running and (not states or states.can_admit)
            if has_batch_slot:
                # The last token always runs, because its logits are not cached. Placeholders cannot be hashed.
                full_blocks = (len(request.tokens) - max(request.num_placeholders, 1)) // BLOCK_SIZE
                cached = self.block_manager.cached_prefix(map(request.block_hash, range(full_blocks)))
                num_cached = len(cached)
                if states:
                    cached = cached[: states.usable_blocks(request, num_cached)]
                num_new = blocks_for(len(request.tokens)) - len(cached)
                block_table = self.block_manager.allocate(cached, num_new)
                if block_table:
                    break
            displaces_background = not request.background and self.running[-1].background
            if not displaces_background:
                if not has_batch_slot or request is not oldest:
                    return False
                # The oldest takes back the blocks of those that overtook it, but only once they are all that it lacks.
                newer = [other for other in self.running if _priority(other) > _priority(request)]
                their_blocks = [block for other in newer for block in other.block_table]
                if not self.block_manager.can_allocate(cached, num_new, after_freeing=their_blocks):
                    return False
            ends.pop(self._preempt(self.running[-1]), None)
        request.block_table = block_table
        request.num_computed = len(cached) * BLOCK_SIZE
        if states:
            states.admit(request, num_cached)
        if request.cached_tokens is None:
            request.cached_tokens = request.num_computed
            self.cached_tokens += request.num_computed
            self.prompt_tokens += request.prompt_length
        self.waiting.remove(request)
        insort(self.running, request, key=_priority)
        return True

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        self.block_manager.free(request.block_table)
        if self.state_manager:
            self.state_manager.release(request)
        request.block_table = []
        request.num_computed = 0
        request.draft = []


def _overtakers(prompts: list[Request]) -> list[Request]:
    """The prompts that are at most half as long as one before them, shortest first."""
    found = []
    longest = 0
    for request in prompts:
        if 2 * len(request.tokens) <= longest:
            found.append(request)
        longest = max(longest, len(request.tokens))
    return sorted(found, key=lambda request: len(request.tokens))


def _priority(request: Request) -> tuple[bool, int]:
    return request.background, request.arrival


def _count_live(requests: Sequence[Request]) -> int:
    """`requests` must be sorted by priority."""
    return bisect_left(requests, True, key=lambda request: request.background)
