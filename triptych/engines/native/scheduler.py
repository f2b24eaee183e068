"""Which tokens run in the next step: continuous batching, chunked prefill and pre-emption. No tensors here."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from triptych.engines.native.pages import PAGE, PagePool, pages_for
from triptych.engines.native.request import Request

# For this many steps after other requests have run, more are expected, so background prompts run in small chunks.
_WARY_STEPS = 1000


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
    """First come, first served, but background requests come after all others, in `waiting` and in `running`.

    Each request must fit the pool on its own, so that the first can always go on.
    """

    def __init__(self, pool: PagePool, max_running: int, step_tokens: int) -> None:
        self.pool, self._max_running, self._step_tokens = pool, max_running, step_tokens
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0
        # Large steps are a GPU's, where a prompt's step is slow to launch, however few tokens it has.
        self._wary, self._wary_tokens = 0, step_tokens // (2 if step_tokens >= 2048 else 4)
        self.steps = self.drafted = self.accepted = self.generated = 0

    def add(self, request: Request) -> None:
        self.waiting.insert(len(self.waiting) if request.background else _live(self.waiting), request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._suspend(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def schedule(self) -> list[Work]:
        """Running requests go first. Only the newest of a kind can be in mid-prompt, so it holds up no stream."""
        works: list[Work] = []
        budget = self._fill(works, self._step_tokens, background=False)
        self._wary = _WARY_STEPS if works else max(self._wary - 1, 0)
        if len(works) == _live(self.running):
            has_prompt = any(end - start > 1 for _, start, end in works)
            for_prompts = 0 if has_prompt else self._wary_tokens if self._wary else self._step_tokens
            share = min(budget, len(self.running) - len(works) + for_prompts)
            budget -= share - self._fill(works, share, background=True)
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

    def _fill(self, works: list[Work], budget: int, background: bool) -> int:
        """Adds work of one kind, and returns what is left of the budget."""
        while budget:
            index, running = len(works), len(self.running) if background else _live(self.running)
            if not (self._grow(index) if index < running else self._admit(index, background)):
                break
            request = self.running[index]
            end = request.chunk_end(min(len(request.tokens), request.computed + budget))
            works.append(Work(request, request.computed, end))
            budget = max(budget - (end - request.computed), 0)
        return budget

    def _room_for_draft(self, request: Request, budget: int) -> int:
        """A draft gets only what is left over. It pre-empts no one."""
        extra = min(len(request.draft), budget, request.sampling.max_tokens - request.generated - 1)
        missing = pages_for(len(request.tokens) + extra) - len(request.pages)
        request.pages += self.pool.take([], max(missing, 0)) or []
        return min(extra, len(request.pages) * PAGE - len(request.tokens))

    def _grow(self, index: int) -> bool:
        """Find room for a running request's next token, by pre-empting the newest. False if that was itself."""
        request = self.running[index]
        while len(request.pages) < pages_for(len(request.tokens)):
            if page := self.pool.take([], 1):
                request.pages += page
                continue
            if self._pre_empt() is request:
                return False
        return True

    def _pre_empt(self) -> Request:
        last = self.running[-1]
        self._suspend(last)
        self.waiting.insert(_live(self.waiting) if last.background else 0, last)
        self.preemptions += 1
        return last

    def _admit(self, index: int, background: bool) -> bool:
        """At `index` in `running`. Any that are there already are in the background, and make room."""
        if not self.waiting or (request := self.waiting[0]).background != background:
            return False
        while True:
            if len(self.running) < self._max_running:
                # The last token always runs, because its logits are not cached.
                shared = self.pool.cached(map(request.digest, range((len(request.tokens) - 1) // PAGE)))
                if pages := self.pool.take(shared, pages_for(len(request.tokens)) - len(shared)):
                    break
            if index == len(self.running):
                return False
            self._pre_empt()
        request.pages, request.computed = pages, len(shared) * PAGE
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
            self.cached_tokens += request.computed
            self.prompt_tokens += request.prompt_length
        self.running.insert(index, self.waiting.popleft())
        return True

    def _suspend(self, request: Request) -> None:
        self.running.remove(request)
        self.pool.release(request.pages)
        request.pages, request.computed, request.draft = [], 0, []


def _live(requests: Sequence[Request]) -> int:
    return bisect_left(requests, True, key=lambda request: request.background)
