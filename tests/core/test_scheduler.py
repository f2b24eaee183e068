"""The scheduler and its num_blocks, with a stand-in for the network that checks what each block really holds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych.engines.native.batch import Batch
from triptych.engines.native.block_manager import BLOCK_SIZE, BlockManager
from triptych.engines.native.request import Request
from triptych.engines.native.scheduler import Scheduler, Work
from triptych.types import MediaSpan, Prompt, SamplingParams


def request(tokens, count=4, key=None, at=(3,), background=False):
    media = (MediaSpan(key, np.array(at)),) if key else ()
    return Request(Prompt(list(tokens), media), (), SamplingParams(count, background=background))


def meaning(r, end):
    """All that a token's keys and values depend on."""
    return hash((*(r.tokens + r.draft)[:end], *(span.key for span in r.prompt.media if span.indices[0] < end)))


def run(works, memory):
    batch = Batch.of(works, axes=1)
    for (r, start, end), row in zip(works, batch.first_rows, strict=True):
        memory.update({batch.slots[row + i - start]: meaning(r, i + 1) for i in range(start, end)})
    for r, _, end in works:
        assert all(
            memory[r.block_table[i // BLOCK_SIZE] * BLOCK_SIZE + i % BLOCK_SIZE] == meaning(r, i + 1)
            for i in range(end)
        )
    return [meaning(w.request, w.end - i) % 3 for w in works for i in reversed(range(w.num_samples))]


def step(scheduler, memory):
    scheduler.record(works := scheduler.schedule(), run(works, memory))
    return works


def run_ahead(scheduler, works, chosen, memory, num_steps):
    """As the runner does, with the tokens that the scheduler does not have yet. Returns the works and their tokens."""
    if all(r.prompt_length <= start == len(r.tokens) - 1 for r, start, _ in works):
        works = scheduler.add_steps(works, num_steps)
    known = {r: r.tokens for r, _, _ in works}
    counts = [work.num_samples for work in works]
    for r in known:
        r.tokens = [token if token >= 0 else chosen[~token] for token in r.tokens]
    outputs = {r: [] for r in known}
    for later in range(max(counts, default=0) or 1):
        active = [w for w, count in zip(works, counts, strict=True) if later < max(count, 1)]
        parts = [Work(r, start + later, min(end, len(r.tokens))) for r, start, end in active]
        sampling = [part.request for part in parts if part.num_samples]
        for r, token in zip(sampling, run(parts, memory) if parts else [], strict=True):
            r.tokens.append(token)
            outputs[r].append(token)
    for r, tokens in known.items():
        r.tokens = tokens
    return works, [token for tokens in outputs.values() for token in tokens]


def guess(r, right):
    """A draft whose first tokens are right."""
    for _ in range(right):
        r.draft.append(meaning(r, len(r.tokens) + len(r.draft)) % 3)
    r.draft += [7] * 18


def finish(scheduler, memory):
    while scheduler.running or scheduler.waiting:
        step(scheduler, memory)


arrivals = st.tuples(st.integers(0, 1), st.integers(5, 60), st.integers(1, 36), st.sampled_from([None, "a", "b"]))
resizes = st.integers(6, 20).map(range)


@given(
    st.lists(st.one_of(arrivals, st.integers(0, 9), resizes, st.none(), st.none()), min_size=10, max_size=60),
    st.integers(6, 12),
)
def test_any_mix_of_arrivals_drafts_resizes_and_aborts_reads_the_right_blocks_and_leaks_none(events, num_blocks):
    scheduler, memory, requests, aborted = Scheduler(BlockManager(num_blocks), 4, 24), {}, [], set()
    for event in events:
        if isinstance(event, tuple):
            token, length, count, key = event
            requests.append(request([token] * length, count, key, at=(3 + 15 * token,), background=length % 3 == 0))
            scheduler.add(requests[-1])
        elif isinstance(event, range):
            scheduler.resize(len(event))
            memory = {slot: value for slot, value in memory.items() if slot // BLOCK_SIZE <= len(event)}
        elif event is not None and requests:
            aborted.add(victim := requests[event % len(requests)])
            scheduler.remove(victim)
        elif scheduler.running or scheduler.waiting:
            assert sum(work.end - work.start for work in step(scheduler, memory)) <= 24
            assert len(scheduler.running) <= 4
            for r in scheduler.running:
                if r.num_generated:
                    guess(r, len(r.tokens) % 7)
    finish(scheduler, memory)
    assert all(r.tokens[i] == meaning(r, i) % 3 for r in requests for i in range(r.prompt_length, len(r.tokens)))
    assert all(r.num_generated == r.sampling.max_tokens for r in requests if r not in aborted)
    assert scheduler.block_manager.num_used == 0


@pytest.mark.parametrize("num_steps", [1, 8])
@given(st.lists(st.one_of(arrivals, st.integers(0, 9), *[st.none()] * 6), min_size=10, max_size=60), st.integers(6, 12))
def test_steps_launched_ahead_give_the_same_tokens_through_stops_and_aborts(num_steps, events, num_blocks):
    scheduler, memory, requests, ahead = Scheduler(BlockManager(num_blocks), 3, 40), {}, [], ([], [])
    for event in events + [None] * 400:
        if isinstance(event, tuple):
            token, length, count, _ = event
            sampling = SamplingParams(count, stop_token_ids=frozenset({0} if token else ()), background=length % 3 == 0)
            requests.append(Request(Prompt([token] * length), (), sampling))
            scheduler.add(requests[-1])
        elif event is not None and requests:
            scheduler.remove(requests.pop(event % len(requests)))
        elif works := ahead[0] or scheduler.schedule():
            tokens, ahead = ahead[1] if ahead[0] else run(works, memory), ([], [])
            if sum(tokens) % 5 == 4 and all(w.num_samples <= 1 for w in works):
                scheduler.record(works, tokens)
                continue
            taken, following = scheduler.record_placeholders(works), scheduler.schedule()
            ahead = run_ahead(scheduler, following, tokens, memory, num_steps)
            scheduler.resolve_placeholders(works, taken, tokens)
    for r in requests:
        output, stops = r.tokens[r.prompt_length :], r.sampling.stop_token_ids
        assert output == [meaning(r, i) % 3 for i in range(r.prompt_length, len(r.tokens))]
        assert not stops & set(output[:-1])
        assert output[-1] in stops or len(output) == r.sampling.max_tokens
        unhashed = Request(Prompt(r.tokens), (), r.sampling)
        assert r._block_hashes == [unhashed.block_hash(block) for block in range(len(r._block_hashes))]
    assert scheduler.block_manager.num_used == 0


def test_a_long_prompt_runs_in_chunks_beside_a_stream():
    scheduler, memory = Scheduler(BlockManager(20), 4, 32), {}
    scheduler.add(request([1] * 5, 10))
    step(scheduler, memory)
    scheduler.add(request([2] * 70))
    spans = [[work[1:] for work in step(scheduler, memory)] for _ in range(3)]
    assert spans == [[(5, 6), (0, 31)], [(6, 7), (31, 62)], [(7, 8), (62, 70)]]


def test_the_prefix_cache_knows_media_by_key():
    scheduler, memory = Scheduler(BlockManager(20), 4, 64), {}
    requests = [request([7] * 50, key=key, at=(20, 21)) for key in ("cat", "cat", "dog")]
    for r in requests:
        scheduler.add(r)
        finish(scheduler, memory)
    assert [r.cached_tokens for r in requests] == [0, 48, 16]


def test_the_newest_request_is_pre_empted():
    scheduler, memory = Scheduler(BlockManager(4), 4, 64), {}
    old, new = request([1] * 32, 20), request([2] * 32, 20)
    scheduler.add(old)
    scheduler.add(new)
    step(scheduler, memory)
    step(scheduler, memory)
    assert (scheduler.running, list(scheduler.waiting), scheduler.preemptions) == ([old], [new], 1)


def test_mrope_positions_hold_across_chunks_and_go_on_from_the_largest():
    positions = np.array([[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]])
    scheduler, seen = Scheduler(BlockManager(4), 1, 4), []
    scheduler.add(Request(Prompt([0] * 6, positions=positions), (), SamplingParams(3)))
    while works := scheduler.schedule():
        seen += Batch.of(works, axes=3).positions.tolist()
        scheduler.record(works, [0] * works[0].num_samples)
    assert seen == [*positions.T.tolist(), [4, 4, 4], [5, 5, 5]]


def test_a_live_request_runs_at_once_beside_a_full_batch_of_background_ones():
    scheduler, memory = Scheduler(BlockManager(40), 2, 40), {}
    batch = [request([n] * 20, 30, background=True) for n in range(3)]
    for r in batch:
        scheduler.add(r)
    step(scheduler, memory)
    scheduler.add(live := request([9] * 30, 2))
    assert [(work.request, work.end - work.start) for work in step(scheduler, memory)] == [(live, 30), (batch[0], 1)]
    step(scheduler, memory)
    # While more may come, a background prompt runs in small chunks.
    assert sum(work.end - work.start for work in step(scheduler, memory)) <= 11
    finish(scheduler, memory)
    assert [r.num_generated for r in (live, *batch)] == [2, 30, 30, 30]


def test_at_a_gpus_step_size_a_background_image_is_one_step_beside_a_live_stream():
    scheduler, memory = Scheduler(BlockManager(100), 4, 2048), {}
    scheduler.add(request([9] * 5, 10))
    step(scheduler, memory)
    for n in range(2):
        scheduler.add(request([n] * 600, background=True))
    assert [work.end - work.start for work in step(scheduler, memory)] == [1, 600, 424]


def chunks(works):
    return {work.request: work.end - work.start for work in works}


def advance(scheduler):
    """A step without the check of the blocks' contents, which is too slow for long prompts."""
    works = scheduler.schedule()
    scheduler.record(works, [0] * sum(work.num_samples for work in works))
    return chunks(works)


def test_a_short_prompt_joins_the_next_step_of_a_long_one():
    scheduler = Scheduler(BlockManager(3000), 8, 2048)
    scheduler.add(long := request([1] * 40_000))
    advance(scheduler)
    scheduler.add(image := request([2] * 800))
    scheduler.add(text := request([3] * 20))
    assert advance(scheduler) == {long: 1228, image: 800, text: 20}
    assert advance(scheduler) == {long: 2046, image: 1, text: 1}


def test_short_prompts_overtake_one_that_waits_for_blocks():
    scheduler = Scheduler(BlockManager(3000), 8, 2048)
    scheduler.add(first := request([1] * 38_000, 500))
    scheduler.add(second := request([2] * 38_000))
    while not first.num_generated:
        advance(scheduler)
    short = [request([n] * 900) for n in (3, 4)]
    for r in short:
        scheduler.add(r)
    assert advance(scheduler) == {first: 1, short[0]: 900, short[1]: 900}
    assert list(scheduler.waiting) == [second]


@pytest.mark.parametrize(("num_blocks", "max_running"), [(20, 64), (22, 3), (200, 3), (200, 64)])
def test_endless_short_requests_do_not_starve_a_long_one(num_blocks, max_running):
    scheduler, memory = Scheduler(BlockManager(num_blocks), max_running, 128), {}
    scheduler.add(request([1] * 200, 5))
    scheduler.add(long := request([2] * 300, 1))
    for n in range(16):
        for each in range(3):
            scheduler.add(request([3 + n, each] * 10, 200))
        step(scheduler, memory)
    assert long.finish_reason == "length"


def test_prompts_of_like_length_run_in_order_in_full_steps():
    scheduler = Scheduler(BlockManager(3000), 8, 2048)
    requests = [request([n] * length, 1) for n, length in enumerate((3000, 2500, 2000))]
    for r in requests:
        scheduler.add(r)
    a, b, c = requests
    assert [advance(scheduler) for _ in range(4)] == [{a: 2048}, {a: 952, b: 1096}, {b: 1404, c: 644}, {c: 1356}]


@pytest.mark.parametrize(("after_a_short_request", "last"), [(False, [1024] * 20), (True, [512] * 40)])
def test_chunks_shrink_as_the_context_that_they_attend_to_grows(after_a_short_request, last):
    scheduler = Scheduler(BlockManager(3000), 8, 2048)
    if after_a_short_request:
        scheduler.add(request([2] * 20, 1))
        advance(scheduler)
    scheduler.add(long := request([1] * 36_864, 1))
    sizes = []
    while not long.finish_reason:
        sizes.append(advance(scheduler)[long])
    assert sizes == [2048] * 4 + [1024] * 8 + last
