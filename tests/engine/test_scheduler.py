"""The scheduler and the KV cache, without weights, against a memory that really keeps cells."""

import hashlib
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv.engine.kv.cache import KVCache
from llamasrv.engine.kv.media_spans import MediaSpans, Span
from llamasrv.engine.output.queue import OutputQueue
from llamasrv.engine.sched.batch_planner import BatchPlanner
from llamasrv.engine.sched.prefill_split import PrefillSplit
from llamasrv.engine.sched.schedulable import Schedulable
from llamasrv.engine.sched.scheduler import LOOKAHEAD, Scheduler
from llamasrv.native.memory import MemoryKind

IMAGE = b"\xff[\xc8-\xfe]+"
CONTROL = 199


class Cell:
    def __init__(self, token):
        self.token = token


class FakeMemory:
    max_rollback = 0

    def __init__(self, n_ctx, n_seq, rolls_back, checkpoint_bytes):
        self.n_ctx, self.n_seq, self.rolls_back, self.checkpoint_bytes = n_ctx, n_seq, rolls_back, checkpoint_bytes
        self.kind = MemoryKind.FULL_ATTENTION if rolls_back else MemoryKind.RECURRENT
        self.sequences = [[] for _ in range(n_seq)]

    def used(self):
        return len({id(cell) for sequence in self.sequences for cell in sequence})

    def tokens(self, seq):
        return [cell.token for cell in self.sequences[seq]]

    def can_truncate(self, seq, length):
        return self.rolls_back or length == 0 or length >= len(self.sequences[seq])

    def truncate(self, seq, length):
        del self.sequences[seq][length if self.can_truncate(seq, length) else 0 :]
        return len(self.sequences[seq])

    def clear(self):
        self.sequences = [[] for _ in self.sequences]

    def copy(self, source, target):
        self.sequences[target] = list(self.sequences[source])

    def state_size(self, seq, partial=False):
        return self.checkpoint_bytes if partial else len(self.sequences[seq])

    def read_state(self, seq, partial=False, size=0):
        assert size in (0, self.state_size(seq, partial))
        return self.digest(self.tokens(seq)) if partial else np.array(self.tokens(seq), np.uint8)

    def digest(self, tokens):
        """A recurrent state: of one size, and different for each prefix."""
        return np.frombuffer(hashlib.shake_128(bytes(tokens)).digest(self.checkpoint_bytes), np.uint8)

    def write_state(self, seq, data, rewind_to=None):
        if rewind_to is None:
            self.sequences[seq] = list(map(Cell, data.tolist()))
        else:
            assert np.array_equal(self.digest(self.tokens(seq)[:rewind_to]), data), "a checkpoint of other tokens"
            del self.sequences[seq][rewind_to:]
        assert self.used() <= self.n_ctx
        return True


class Simulation:
    """Plays the engine's part, and checks the accounting against the cells at every step."""

    def __init__(self, n_ctx=512, n_seq=4, n_batch=64, cache_bytes=0, rolls_back=True, checkpoint_bytes=30, split=None):
        self.cells = FakeMemory(n_ctx, n_seq, rolls_back, checkpoint_bytes)
        self.kv_cache = KVCache(self.cells, cache_bytes)
        self.scheduler = Scheduler(self.kv_cache, n_batch, n_outputs=max(8, n_seq), control_tokens=[CONTROL])
        self.planner = BatchPlanner(self.scheduler, split)
        self.planner.budget.observe(n_batch, 0.001)
        self.ends, self.started, self.computed, self.batches = {}, [], 0, []

    def add(self, prompt, max_tokens=4, scored=False, seconds=0, **options):
        spans = [Span(*found.span(), len(found[0])) for found in re.finditer(IMAGE, bytes(prompt))]
        sequence = Schedulable(prompt, OutputQueue(1), spans=MediaSpans(spans), **options)
        sequence.seconds_per_step = seconds
        sequence.next_logprob = 1 if scored and not spans else None
        self.ends[sequence] = min(len(prompt) + max_tokens, self.kv_cache.capacity)
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.ends[sequence]

    def step(self):
        admitted = self.scheduler.admit()
        assert all(sequence.spans.boundary(sequence.computed) == sequence.computed for sequence in admitted)
        self.started += admitted
        now = len(self.batches) / 10
        chunks = self.planner.plan(now, [], has_drafts=False)
        assert chunks, "sequences are waiting and nothing runs"
        assert sum(chunk.count for chunk in chunks) <= self.scheduler.n_batch
        assert sum(chunk.n_logits for chunk in chunks) <= self.scheduler.n_outputs
        assert len({chunk.sequence.adapter for chunk in chunks}) == 1
        assert len(chunks) == 1 or not any(chunk.is_image for chunk in chunks)
        self.batches.append([(chunk.position, chunk.count) for chunk in chunks])
        for chunk in chunks:
            self.decode(chunk)
        assert self.planner.review(chunks, now) == []
        for sequence in [chunk.sequence for chunk in chunks if len(chunk.sequence.tokens) == self.ends[chunk.sequence]]:
            self.remove(sequence)
        if not self.ends:
            self.kv_cache.offload_ahead()
        assert self.cells.used() == self.kv_cache.used <= self.kv_cache.capacity
        assert self.kv_cache.host_cache.size <= self.kv_cache.host_cache.capacity
        assert self.kv_cache.checkpoints.size <= self.kv_cache.checkpoints.capacity
        for slot in self.kv_cache.slots:
            assert self.cells.tokens(slot.seq) == slot.tokens[: slot.length].tolist()

    def decode(self, chunk):
        sequence, end = chunk.sequence, chunk.position + chunk.count
        assert self.cells.tokens(chunk.slot.seq) == sequence.tokens[: chunk.position].tolist()
        assert chunk.slot.scope == sequence.scope
        assert chunk.n_logits == max(0, end - sequence.first_logits_position), (
            "the logits that are needed, and no others"
        )
        assert chunk.position <= sequence.first_logits_position
        assert {token >= 200 for token in sequence.tokens[chunk.position : end]} == {chunk.is_image}
        self.cells.sequences[chunk.slot.seq] += map(Cell, sequence.tokens[chunk.position : end])
        assert self.cells.used() <= self.kv_cache.capacity
        self.computed += chunk.count
        self.scheduler.commit(chunk)
        if sequence.next_logprob is not None:
            sequence.next_logprob = max(sequence.next_logprob, end + 1)
        sequence.own_seconds += sequence.seconds_per_step
        if chunk.is_last:
            sequence.stats.first_token = 0
            sequence.tokens.append(sum(sequence.tokens) % 3)

    def finish(self):
        for _ in range(20_000):
            if not self.ends:
                assert self.kv_cache.pinned() == 0
                return self
            self.step()
        raise AssertionError("some sequence never finishes")


def text(seed, count):
    return random.Random(seed).choices(range(200), k=count)


def text_or_image(seed, count):
    """Two images differ only in their last cell, and text follows them as it does in a template."""
    return text(seed, count) if seed < 3 else [255, *[200] * max(0, count - 3), 201 + seed % 2, 0]


arrivals = st.tuples(
    st.lists(st.tuples(st.integers(0, 4), st.sampled_from([1, 5, 20, 60])), min_size=1, max_size=3),
    st.integers(1, 80),
    st.fixed_dictionaries(
        {"scored": st.booleans(), "deterministic": st.booleans(), "scope": st.sampled_from("aab")},
        optional={"adapter": st.sampled_from("xy"), "seconds": st.just(0.2)},
    ),
)


@settings(max_examples=300)
@given(
    sim=st.builds(
        Simulation,
        n_ctx=st.sampled_from([190, 256, 1000]),
        n_seq=st.integers(1, 6),
        n_batch=st.sampled_from([8, 64, 512]),
        cache_bytes=st.sampled_from([0, 200, 10_000]),
        rolls_back=st.booleans(),
        split=st.none() | st.builds(PrefillSplit, st.just(100)),
    ),
    script=st.lists(arrivals | st.integers(1, 30) | st.floats(0, 0.99), max_size=25),
)
def test_any_traffic_finishes_with_correct_accounting(sim, script):
    for action in script:
        if isinstance(action, tuple):
            parts, max_tokens, options = action
            sim.add([token for seed, count in parts for token in text_or_image(seed, count)], max_tokens, **options)
        elif isinstance(action, int):
            for _ in range(action):
                if sim.ends:
                    sim.step()
        elif sim.ends:
            sim.remove(list(sim.ends)[int(action * len(sim.ends))])
    assert not sim.finish().scheduler.running


@given(rolls_back=st.booleans(), n_batch=st.sampled_from([16, 512]))
def test_a_common_prefix_is_computed_once(rolls_back, n_batch):
    sim = Simulation(n_seq=8, n_batch=n_batch, rolls_back=rolls_back)
    for seed in range(1, 9):
        sim.add([*text(0, 200), seed, seed], max_tokens=1)
    assert sim.finish().computed == 200 + 8 * 2


def test_scopes_share_nothing():
    sim = Simulation(n_ctx=256, cache_bytes=10_000)
    sequences = [sim.add(text(0, 200), scope=scope) for scope in "abab"]
    sim.finish()
    assert [sequence.cached for sequence in sequences] == [0, 0, 199, 199]


@given(rolls_back=st.booleans(), deterministic=st.booleans())
def test_a_sequence_that_reuses_no_prefix_still_leaves_its_own(rolls_back, deterministic):
    sim, cached = Simulation(n_ctx=1000, cache_bytes=10_000, rolls_back=rolls_back), []
    for reuse_prefix in (False, False, True):
        sequence = sim.add(text(0, 200), deterministic=deterministic)
        sequence.reuse_prefix = reuse_prefix
        sim.finish()
        cached.append(sequence.cached)
    assert cached[:2] == [0, 0]
    assert cached[2] >= 192


def test_a_long_prompt_does_not_pause_decoding_or_a_short_prompt():
    sim = Simulation(n_ctx=2000)
    streaming = sim.add([1], max_tokens=100)
    sim.step()
    long, short = sim.add(text(1, 1500)), sim.add(text(2, 10))
    for steps in range(1, 6):
        sim.step()
        assert len(streaming.tokens) == 2 + steps
    assert short not in sim.ends
    assert 0 < long.computed < 1500


def test_the_newest_sequence_is_preempted():
    sim = Simulation(n_ctx=256)
    old, new = sim.add(text(1, 100), max_tokens=100), sim.add(text(2, 100), max_tokens=100)
    while not sim.scheduler.preemptions:
        sim.step()
    assert (sim.scheduler.running, list(sim.scheduler.waiting)) == ([old], [new])
    sim.finish()


def test_cached_prompts_go_first_but_starve_nobody():
    sim = Simulation(n_seq=1)
    sim.add(text(0, 100))
    sim.finish()
    cold = sim.add(text(1, 100))
    warm = [sim.add([*text(0, 100), index]) for index in range(30)]
    sim.finish()
    assert sim.started[1] is warm[0]
    assert sim.started.index(cold) <= 1 + LOOKAHEAD


def test_a_deterministic_sequence_reuses_only_the_chunks_that_a_cold_run_would_compute():
    cold = Simulation(n_ctx=1000)
    cold.add(text(0, 200), deterministic=True)
    warm = Simulation(n_ctx=1000, cache_bytes=10_000)
    for prompt, deterministic in [(text(0, 150), True), (text(0, 190), False), (text(5, 80), False)]:
        warm.add(prompt, deterministic=deterministic)
        warm.finish()
    warm.batches.clear()
    sequence = warm.add(text(0, 200), deterministic=True)
    warm.step()
    assert warm.kv_cache.used == sequence.computed, "other cells would change the order of its own"
    assert sequence.cached == 128
    assert warm.finish().batches == cold.finish().batches[2:]


def test_the_next_prefix_to_be_evicted_is_offloaded_while_nothing_runs():
    sim = Simulation(n_ctx=256, cache_bytes=10_000)
    for seed in range(3):
        sim.add(text(seed, 100))
        sim.finish()
    sim.cells.read_state = None
    returning = sim.add([*text(0, 100), 1])
    sim.scheduler.admit()
    assert returning.cached == 100


def test_a_long_shared_prefix_is_not_copied_for_the_sake_of_a_short_tail():
    def offloaded(tail):
        sim = Simulation(n_ctx=4000, n_seq=2, cache_bytes=100_000)
        for seed in range(1, 5):
            sim.add([*text(0, 1000), *text(seed, tail)])
            sim.finish()
        return len(sim.kv_cache.host_cache.in_scope(None))

    assert (offloaded(60), offloaded(400)) == (0, 2)


@pytest.mark.parametrize(("seconds", "chunk"), [(0.5, 256), (60, 64)])
def test_beside_a_stream_a_prompt_is_cut_into_chunks_of_a_quarter_second(seconds, chunk):
    sim = Simulation(n_ctx=4096, n_batch=512)
    sim.planner.budget.observe(512, seconds)
    sim.add(text(1, 10), max_tokens=50)
    sim.step()
    sim.add(text(2, 2000))
    sim.step()
    assert sim.batches[-1] == [(10, 1), (0, chunk)]


@pytest.mark.parametrize(("deterministic", "n_together"), [(False, 3), (True, 20)])
def test_a_slow_request_sits_out_steps_unless_all_are_seeded(deterministic, n_together):
    sim = Simulation()
    sim.add(text(1, 5), max_tokens=20, deterministic=deterministic)
    sim.add(text(2, 5), max_tokens=20, deterministic=deterministic, seconds=0.19)
    assert sum(len(batch) == 2 for batch in sim.finish().batches) == n_together
