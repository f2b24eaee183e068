"""The scheduler with recurrent states, and a stand-in for the network that checks what each slot really holds."""

from hypothesis import given
from hypothesis import strategies as st

from tests.core.test_scheduler import arrivals, guess, meaning, request, run
from triptych.engines.native.batch import Batch
from triptych.engines.native.block_manager import BlockManager
from triptych.engines.native.scheduler import Scheduler
from triptych.engines.native.state_manager import StateManager


class Engine:
    def __init__(self, num_blocks, num_states, step_tokens=40):
        self.scheduler = Scheduler(BlockManager(num_blocks), 4, step_tokens, StateManager(num_states))
        self.blocks, self.states, self.queued = {}, {0: hash(())}, None

    @property
    def busy(self):
        return self.scheduler.running or self.scheduler.waiting or self.queued

    def run(self, works, previous_tokens=()):
        unsettled = {r: r.tokens[-1] for r, _, _ in works if r.tokens[-1] < 0}
        for r, placeholder in unsettled.items():
            r.tokens[-1] = previous_tokens[~placeholder]
        batch = Batch.of(works, axes=1)
        by_row = dict(zip(batch.first_rows, works, strict=True))
        for segments in batch.segments:
            r, index, end = by_row[segments[0].row]
            # A GPU runs the requests at the same time, and reads a run's source until its last token.
            others = {slot for other in batch.segments if other is not segments for each in other for slot in each[2:]}
            assert not {each.target for each in segments} & (others | {0})
            assert segments[0].source not in [each.target for each in segments[:-1]]
            for _, count, source, target in segments:
                assert self.states[source] == meaning(r, index)
                index += count
                self.states[target] = meaning(r, index)
            assert index == end
        tokens = run(works, self.blocks)
        for r, placeholder in unsettled.items():
            r.tokens[-1] = placeholder
        return works, tokens

    def step(self, overlap=False):
        scheduler = self.scheduler
        works, tokens = self.queued or self.run(scheduler.schedule())
        self.queued = None
        if not overlap or any(r.draft for r, _, _ in works):
            scheduler.record(works, tokens)
            return
        rows = scheduler.record_placeholders(works)
        if following := scheduler.schedule():
            self.queued = self.run(following, tokens)
        scheduler.resolve_placeholders(works, rows, tokens)

    def answer(self, r):
        self.scheduler.add(r)
        while self.busy:
            self.step()
        return r


events = st.one_of(arrivals, st.integers(0, 9), *[st.sampled_from(["draft", "overlap", "overlap"])] * 4)


@given(st.lists(events, min_size=30, max_size=90), st.integers(6, 14), st.integers(2, 14))
def test_any_mix_of_drafts_overlaps_and_aborts_reads_the_right_states_and_leaks_none(events, num_blocks, num_states):
    engine, requests = Engine(num_blocks, num_states), []
    scheduler = engine.scheduler
    for event in events + ["overlap", "overlap", "draft"] * 300:
        if isinstance(event, tuple):
            token, length, count, key = event
            at = (min(3 + 15 * token, length - 1),)
            requests.append(request([token] * length, count, key, at, background=length % 3 == 0))
            scheduler.add(requests[-1])
        elif isinstance(event, int):
            if requests:
                scheduler.remove(requests.pop(event % len(requests)))
        elif engine.busy:
            engine.step(overlap=event == "overlap")
            for r in scheduler.running:
                if event == "draft" and r.num_generated and not r.draft:
                    guess(r, len(r.tokens) % 7)
    assert not engine.busy
    assert all(r.num_generated == r.sampling.max_tokens for r in requests)
    assert all(r.tokens[i] == meaning(r, i) % 3 for r in requests for i in range(r.prompt_length, len(r.tokens)))
    assert scheduler.state_manager.num_free == num_states


def test_a_shared_system_prompt_hits_once_two_requests_have_branched_from_it():
    engine = Engine(100, 12)
    asked = [engine.answer(request([1] * 50 + [question] * 60)) for question in (2, 3, 4)]
    assert [r.cached_tokens for r in asked] == [0, 0, 48]


def test_a_long_answer_keeps_one_snapshot_and_the_next_turn_starts_from_it():
    engine = Engine(100, 5)
    engine.answer(request([2] * 30))
    first = engine.answer(request([1] * 10, count=200))
    assert engine.answer(request([*first.tokens, 1, 1])).cached_tokens == 208
    assert engine.answer(request([2] * 30)).cached_tokens == 16


def test_the_oldest_snapshot_is_evicted_first():
    engine = Engine(100, 4)
    for token in (1, 2, 3, 1, 4):
        engine.answer(request([token] * 25, count=1))
    assert [engine.answer(request([token] * 25, count=1)).cached_tokens for token in (1, 3, 4, 2)] == [16, 16, 16, 0]
