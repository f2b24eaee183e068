"""Which tokens run in the next step: continuous batching, chunked prefill and pre-emption. No tensors here."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from triptych.engines.native.block_manager import PAGE, BlockManager, blocks_for
from triptych.engines.native.request import Request

# For this many steps after other requests have run, more are expected, so long and background prompts run in
# small chunks.
_WARY_STEPS = 1000
# A chunk attends to all the tokens before it. Once those would fill this many steps, the chunk is halved, and then
# halved again. For an 8B model, that keeps a step within about 1.5 times the duration of a prompt's first.
_HALF_CHUNK_AFTER_STEPS = 4
_QUARTER_CHUNK_AFTER_STEPS = 8


class Work(NamedTuple):
    """Run a request's tokens from `start` to before `end`. Those past its own are its draft."""

    request: Request
    start: int
    end: int

    @property
    def samples(self) -> int:
        """How many of its last rows choose a token."""
        return max(self.end - len(self.request.tokens) + 1, 0)

    @property
    def token_ids(self) -> list[int]:
        return self.request.tokens[self.start : self.end] + self.request.draft[: max(self.samples - 1, 0)]


class Scheduler:
    """First come, first served, except that short prompts may use half of each step to overtake long ones.

    `waiting` and `running` are in order of arrival, with background requests after all others. The last running
    request is always the first to be pre-empted, so a request never loses its pages to one that overtook it.
    Each request must fit the pool on its own, so that the first can always go on.
    """

    def __init__(self, pool: BlockManager, max_running: int, step_tokens: int) -> None:
        self.pool, self._max_running, self._step_tokens = pool, max_running, step_tokens
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0
        # Large steps are a GPU's, where a prompt's step is slow to launch, however few tokens it has.
        self._wary, self._wary_tokens = 0, step_tokens // (2 if step_tokens >= 2048 else 4)
        self.steps = self.drafted = self.accepted = self.generated = 0
        self._arrivals = 0
        self._short_requests_expected = 0  # for this many more steps

    def add(self, request: Request) -> None:
        request.arrival = self._arrivals
        self._arrivals += 1
        insort(self.waiting, request, key=_priority)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._suspend(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def schedule(self) -> list[Work]:
        """Live requests go first, then background ones, and drafts get what is left."""
        ends: dict[Request, int] = {}  # where each scheduled request's work ends
        budget = self._fill(ends, self._step_tokens, background=False)
        self._wary = _WARY_STEPS if ends else max(self._wary - 1, 0)
        has_short = any(request.prompt_length <= self._step_tokens for request in ends)
        self._short_requests_expected = _WARY_STEPS if has_short else max(self._short_requests_expected - 1, 0)
        if len(ends) == _live(self.running):
            has_prompt = any(end - request.computed > 1 for request, end in ends.items())
            for_prompts = 0 if has_prompt else self._wary_tokens if self._wary else self._step_tokens
            share = min(budget, len(self.running) - len(ends) + for_prompts)
            budget -= share - self._fill(ends, share, background=True)
        works = [Work(request, request.computed, ends[request]) for request in self.running if request in ends]
        for index, (request, start, end) in enumerate(works):
            if request.draft and end == len(request.tokens):
                extra = self._room_for_draft(request, budget)
                works[index], budget = Work(request, start, end + extra), budget - extra
        return works

    def record(self, works: list[Work], tokens: list[int]) -> list[range]:
        """`tokens` has one for each row that samples. Returns, for each work, which of them became output.

        A request that has ended since its work was scheduled holds no pages, and gets nothing.
        """
        taken, row = [], 0
        for work in works:
            request, samples, count = work.request, work.samples, 0
            # A row stands if the guesses before it were right.
            while count < samples and request.pages and not request.finish_reason:
                if count and request.draft[count - 1] != request.tokens[-1]:
                    break
                request.append(tokens[row + count])
                count += 1
            taken.append(range(row, row + count))
            row += samples
            if request.pages:
                self._advance(work, samples, count)
                if request.finish_reason:
                    self._suspend(request)
        return taken

    def anticipate(self, works: list[Work]) -> list[range]:
        """`record`, before the tokens are known, so that the next step can be scheduled. `settle` must follow.

        No work may have a draft.
        """
        taken, row = [], 0
        for work in works:
            request, samples = work.request, work.samples
            taken.append(range(row, row + (samples if request.pages else 0)))
            row += samples
            if request.pages:
                request.tokens += [~each for each in taken[-1]]
                self._advance(work, samples, samples)
                if request.generated >= request.sampling.max_tokens:
                    self._suspend(request)
        return taken

    def settle(self, works: list[Work], taken: list[range], tokens: list[int]) -> None:
        for (request, _, _), rows in zip(works, taken, strict=True):
            if rows:
                request.append(tokens[~request.tokens.pop()])
                if request.finish_reason:
                    self.remove(request)

    def _advance(self, work: Work, samples: int, count: int) -> None:
        """`count` of the work's `samples` rows have become output."""
        request = work.request
        request.computed, request.draft = work.end - (samples - count), []
        if samples:
            self.steps, self.generated = self.steps + 1, self.generated + count
            self.drafted, self.accepted = self.drafted + samples - 1, self.accepted + count - 1
        for page in range(work.start // PAGE, request.computed // PAGE):
            self.pool.publish(request.pages[page], request.digest(page))

    def _fill(self, ends: dict[Request, int], budget: int, background: bool) -> int:
        """Schedules the requests of one kind, and returns what is left of the budget."""
        prompts = []
        for request in [request for request in self.running if request.background == background]:
            if len(request.tokens) - request.computed > 1:
                prompts.append(request)
            elif budget and request.pages and self._grow(request):
                ends[request] = len(request.tokens)
                budget -= 1
        prompts = [request for request in prompts if request.pages]
        prompts += [request for request in self.waiting if request.background == background]
        prompts.sort(key=_priority)
        short = _overtakers(prompts)
        reserved = budget - budget // 2
        budget = reserved + self._prefill(ends, short, budget // 2)
        budget = self._prefill(ends, prompts, budget)
        # If the oldest prompt is waiting for pages, the short ones get its half too.
        return self._prefill(ends, short, budget)

    def _prefill(self, ends: dict[Request, int], prompts: list[Request], budget: int) -> int:
        """Schedules prompts in the given order, and returns what is left of the budget."""
        admitting = True
        for request in prompts:
            if budget <= 0:
                break
            if not request.pages:
                admitting = admitting and self._admit(request, ends)
                if not admitting:
                    continue
            start = ends.get(request, request.computed)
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

    def _room_for_draft(self, request: Request, budget: int) -> int:
        """A draft gets only what is left over. It pre-empts no one."""
        extra = min(len(request.draft), budget, request.sampling.max_tokens - request.generated - 1)
        missing = blocks_for(len(request.tokens) + extra) - len(request.pages)
        request.pages += self.pool.take([], max(missing, 0)) or []
        return min(extra, len(request.pages) * PAGE - len(request.tokens))

    def _grow(self, request: Request) -> bool:
        """Find room for a running request's next token, by pre-empting the newest. False if that was itself."""
        while len(request.pages) < blocks_for(len(request.tokens)):
            if page := self.pool.take([], 1):
                request.pages += page
                continue
            if self._pre_empt() is request:
                return False
        return True

    def _pre_empt(self) -> Request:
        last = self.running[-1]
        self._suspend(last)
        insort(self.waiting, last, key=_priority)
        self.preemptions += 1
        return last

    def _admit(self, request: Request, ends: dict[Request, int]) -> bool:
        """Gives a waiting request the pages for its whole prompt. Those that it pre-empts are removed from `ends`."""
        oldest = self.waiting[0]
        if request.background != oldest.background:
            return False
        # A request that overtakes leaves a place in the batch for the oldest.
        max_running = self._max_running if request is oldest else self._max_running - 1
        if _live(self.running) >= max_running:
            return False
        while True:
            has_place = len(self.running) < max_running
            if has_place:
                # The last token always runs, because its logits are not cached.
                shared = self.pool.cached(map(request.digest, range((len(request.tokens) - 1) // PAGE)))
                new = blocks_for(len(request.tokens)) - len(shared)
                if pages := self.pool.take(shared, new):
                    break
            displaces_background = not request.background and self.running[-1].background
            if not displaces_background:
                if not has_place or request is not oldest:
                    return False
                # The oldest takes back the pages of those that overtook it, but only once they are all that it lacks.
                newer = [other for other in self.running if _priority(other) > _priority(request)]
                if not self.pool.fits(shared, new, [page for other in newer for page in other.pages]):
                    return False
            ends.pop(self._pre_empt(), None)
        request.pages, request.computed = pages, len(shared) * PAGE
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
            self.cached_tokens += request.computed
            self.prompt_tokens += request.prompt_length
        self.waiting.remove(request)
        insort(self.running, request, key=_priority)
        return True

    def _suspend(self, request: Request) -> None:
        self.running.remove(request)
        self.pool.release(request.pages)
        request.pages, request.computed, request.draft = [], 0, []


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


def _live(requests: Sequence[Request]) -> int:
    return bisect_left(requests, True, key=lambda request: request.background)
