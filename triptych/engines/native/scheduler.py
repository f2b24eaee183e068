"""Which tokens run in the next step: continuous batching, chunked prefill and pre-emption. No tensors here."""

from collections import deque
from typing import NamedTuple

from triptych.engines.native.pages import PAGE, PagePool, pages_for
from triptych.engines.native.request import Request


class Work(NamedTuple):
    """Run a request's tokens from `start` to before `end`."""

    request: Request
    start: int
    end: int

    @property
    def samples(self) -> bool:
        return self.end == len(self.request.tokens)


class Scheduler:
    """First come, first served. Each request must fit the pool on its own, so that the oldest can always go on."""

    def __init__(self, pool: PagePool, max_running: int, step_tokens: int) -> None:
        self.pool, self._max_running, self._step_tokens = pool, max_running, step_tokens
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._suspend(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def schedule(self) -> list[Work]:
        """Running requests go first. Only the newest can be in mid-prompt, so a prompt never holds up a stream."""
        works: list[Work] = []
        budget = self._step_tokens
        while budget and (self._grow(len(works)) if len(works) < len(self.running) else self._admit()):
            request = self.running[len(works)]
            end = min(len(request.tokens), request.computed + budget)
            works.append(Work(request, request.computed, end))
            budget -= end - request.computed
        return works

    def record(self, works: list[Work], tokens: list[int]) -> None:
        """`tokens` has one for each work that samples."""
        for work, token in zip([work for work in works if work.samples], tokens, strict=True):
            work.request.append(token)
        for request, start, end in works:
            request.computed = end
            for page in range(start // PAGE, end // PAGE):
                self.pool.publish(request.pages[page], request.digest(page))
            if request.finish_reason:
                self._suspend(request)

    def _grow(self, index: int) -> bool:
        """Find room for a running request's next token, by pre-empting the newest. False if that was itself."""
        request = self.running[index]
        while len(request.pages) < pages_for(len(request.tokens)):
            if page := self.pool.take([], 1):
                request.pages += page
                continue
            newest = self.running[-1]
            self._suspend(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is request:
                return False
        return True

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_running:
            return False
        request = self.waiting[0]
        # The last token always runs, because its logits are not cached.
        shared = self.pool.cached(map(request.digest, range((len(request.tokens) - 1) // PAGE)))
        pages = self.pool.take(shared, pages_for(len(request.tokens)) - len(shared))
        if pages is None:
            return False
        request.pages, request.computed = pages, len(shared) * PAGE
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
            self.cached_tokens += request.computed
            self.prompt_tokens += request.prompt_length
        self.running.append(self.waiting.popleft())
        return True

    def _suspend(self, request: Request) -> None:
        self.running.remove(request)
        self.pool.release(request.pages)
        request.pages, request.computed = [], 0
