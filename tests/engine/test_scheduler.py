"""The scheduler and the pool, without weights, against a memory that really keeps cells."""

import random
import re

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv.engine.job import Job
from llamasrv.engine.layout import Layout, Span
from llamasrv.engine.prefixes import Pool
from llamasrv.engine.scheduler import LOOKAHEAD, Scheduler

IMAGE = b"\xff[\xc8-\xfe]+"


class Cell:
    def __init__(self, token):
        self.token = token


class Cells:
    def __init__(self, n_ctx, n_seq, rewinds):
        self.n_ctx, self.n_seq, self.rewinds = n_ctx, n_seq, rewinds
        self.sequences = [[] for _ in range(n_seq)]

    def used(self):
        return len({id(cell) for sequence in self.sequences for cell in sequence})

    def tokens(self, seq):
        return [cell.token for cell in self.sequences[seq]]

    def can_truncate(self, seq, length):
        return self.rewinds or length == 0 or length >= len(self.sequences[seq])

    def truncate(self, seq, length):
        del self.sequences[seq][length if self.can_truncate(seq, length) else 0 :]
        return len(self.sequences[seq])

    def copy(self, source, target):
        self.sequences[target] = list(self.sequences[source])

    def _state_size(self, seq, partial=False):
        return len(self.sequences[seq])

    def _read_state(self, seq, partial=False):
        return np.array(self.tokens(seq), np.uint8)

    def _write_state(self, seq, data, rewind_to=None):
        if rewind_to is None:
            self.sequences[seq] = list(map(Cell, data.tolist()))
        else:
            assert self.tokens(seq)[:rewind_to] == data.tolist(), "a checkpoint of other tokens"
            del self.sequences[seq][rewind_to:]
        assert self.used() <= self.n_ctx
        return True


class World:
    """Plays the engine's part, and checks the books against the cells at every step."""

    def __init__(self, n_ctx=512, n_seq=4, n_batch=64, cache_bytes=0, rewinds=True):
        self.cells = Cells(n_ctx, n_seq, rewinds)
        self.pool = Pool(self.cells, cache_bytes, rewinds=rewinds)
        self.scheduler = Scheduler(self.pool, n_batch, n_rows=max(8, n_seq))
        self.ends, self.started, self.computed, self.batches = {}, [], 0, []

    def add(self, prompt, reply=4, scored=False, **options):
        spans = [Span(*found.span(), len(found[0])) for found in re.finditer(IMAGE, bytes(prompt))]
        job = Job(prompt, layout=Layout(spans), **options)
        job.scored = 1 if scored and not spans else None
        self.ends[job] = min(len(prompt) + reply, self.pool.capacity)
        self.scheduler.add(job)
        return job

    def remove(self, job):
        self.scheduler.remove(job)
        del self.ends[job]

    def step(self):
        admitted = self.scheduler.admit()
        assert all(job.layout.boundary(job.computed) == job.computed for job in admitted)
        self.started += admitted
        runs = self.scheduler.plan(self.scheduler.n_batch)
        assert runs, "jobs are waiting and nothing runs"
        assert sum(run.count for run in runs) <= self.scheduler.n_batch
        assert sum(run.rows for run in runs) <= self.scheduler.n_rows
        assert len({run.job.adapter for run in runs}) == 1
        assert len(runs) == 1 or not any(run.is_image for run in runs)
        self.batches.append([(run.position, run.count) for run in runs])
        for run in runs:
            self.decode(run)
        for job in [run.job for run in runs if len(run.job.tokens) == self.ends[run.job]]:
            self.remove(job)
        if not self.ends:
            self.pool.save_ahead()
        assert self.cells.used() == self.pool.used <= self.pool.capacity
        assert self.pool.archive.size <= self.pool.archive.capacity
        for slot in self.pool.slots:
            assert self.cells.tokens(slot.seq) == slot.tokens[: slot.length].tolist()

    def decode(self, run):
        job, end = run.job, run.position + run.count
        assert self.cells.tokens(run.slot.seq) == job.tokens[: run.position].tolist()
        assert run.slot.scope == job.scope
        assert run.rows == max(0, end - job.first_row), "a row that is needed, and no other"
        assert run.position <= job.first_row
        assert {token >= 200 for token in job.tokens[run.position : end]} == {run.is_image}
        self.cells.sequences[run.slot.seq] += map(Cell, job.tokens[run.position : end])
        assert self.cells.used() <= self.pool.capacity
        self.computed += run.count
        self.scheduler.commit(run)
        if job.scored is not None:
            job.scored = max(job.scored, end + 1)
        if run.closes_gap:
            job.tokens.append(sum(job.tokens) % 3)

    def finish(self):
        for _ in range(20_000):
            if not self.ends:
                assert self.pool.pinned() == 0
                return self
            self.step()
        raise AssertionError("some job never finishes")


def text(seed, count):
    return random.Random(seed).choices(range(200), k=count)


def text_or_image(seed, count):
    """Two images differ only in their last cell, and text follows them as it does in a template."""
    return text(seed, count) if seed < 3 else [255, *[200] * max(0, count - 3), 201 + seed % 2, 0]


arrivals = st.tuples(
    st.lists(st.tuples(st.integers(0, 4), st.sampled_from([1, 5, 20, 60])), min_size=1, max_size=3),
    st.integers(1, 80),
    st.fixed_dictionaries(
        {"scored": st.booleans(), "repeatable": st.booleans(), "scope": st.sampled_from("aab")},
        optional={"adapter": st.sampled_from("xy")},
    ),
)


@settings(max_examples=300)
@given(
    world=st.builds(
        World,
        n_ctx=st.sampled_from([190, 256, 1000]),
        n_seq=st.integers(1, 6),
        n_batch=st.sampled_from([8, 64, 512]),
        cache_bytes=st.sampled_from([0, 200, 10_000]),
        rewinds=st.booleans(),
    ),
    script=st.lists(arrivals | st.integers(1, 30) | st.floats(0, 0.99), max_size=25),
)
def test_any_traffic_finishes_with_true_books(world, script):
    for action in script:
        if isinstance(action, tuple):
            parts, reply, options = action
            world.add([token for seed, count in parts for token in text_or_image(seed, count)], reply, **options)
        elif isinstance(action, int):
            for _ in range(action):
                if world.ends:
                    world.step()
        elif world.ends:
            world.remove(list(world.ends)[int(action * len(world.ends))])
    assert not world.finish().scheduler.running


@given(rewinds=st.booleans(), n_batch=st.sampled_from([16, 512]))
def test_a_common_prefix_is_computed_once(rewinds, n_batch):
    world = World(n_seq=8, n_batch=n_batch, rewinds=rewinds)
    for seed in range(1, 9):
        world.add([*text(0, 200), seed, seed], reply=1)
    assert world.finish().computed == 200 + 8 * 2


def test_scopes_share_nothing():
    world = World(n_ctx=256, cache_bytes=10_000)
    jobs = [world.add(text(0, 200), scope=scope) for scope in "abab"]
    world.finish()
    assert [job.cached for job in jobs] == [0, 0, 199, 199]


def test_a_long_prompt_does_not_pause_a_reply_or_a_short_prompt():
    world = World(n_ctx=2000)
    streaming = world.add([1], reply=100)
    world.step()
    long, short = world.add(text(1, 1500)), world.add(text(2, 10))
    for steps in range(1, 6):
        world.step()
        assert len(streaming.tokens) == 2 + steps
    assert short not in world.ends
    assert 0 < long.computed < 1500


def test_the_newest_job_is_preempted():
    world = World(n_ctx=256)
    old, new = world.add(text(1, 100), reply=100), world.add(text(2, 100), reply=100)
    while not world.scheduler.preemptions:
        world.step()
    assert (world.scheduler.running, list(world.scheduler.waiting)) == ([old], [new])
    world.finish()


def test_cached_prompts_go_first_but_starve_nobody():
    world = World(n_seq=1)
    world.add(text(0, 100))
    world.finish()
    cold = world.add(text(1, 100))
    warm = [world.add([*text(0, 100), index]) for index in range(30)]
    world.finish()
    assert world.started[1] is warm[0]
    assert world.started.index(cold) <= 1 + LOOKAHEAD


def test_a_repeatable_job_reuses_only_the_chunks_that_a_cold_run_would_compute():
    cold = World(n_ctx=1000)
    cold.add(text(0, 200), repeatable=True)
    warm = World(n_ctx=1000, cache_bytes=10_000)
    for prompt, repeatable in [(text(0, 150), True), (text(0, 190), False), (text(5, 80), False)]:
        warm.add(prompt, repeatable=repeatable)
        warm.finish()
    warm.batches.clear()
    job = warm.add(text(0, 200), repeatable=True)
    warm.step()
    assert warm.pool.used == job.computed, "other cells would change the order of its own"
    assert job.cached == 128
    assert warm.finish().batches == cold.finish().batches[2:]


def test_the_next_prefix_to_go_is_copied_while_nothing_runs():
    world = World(n_ctx=256, cache_bytes=10_000)
    for seed in range(3):
        world.add(text(seed, 100))
        world.finish()
    world.cells._read_state = None
    returning = world.add([*text(0, 100), 1])
    world.scheduler.admit()
    assert returning.cached == 100


def test_a_long_shared_prefix_is_not_copied_for_the_sake_of_a_short_tail():
    def archived(tail):
        world = World(n_ctx=4000, n_seq=2, cache_bytes=100_000)
        for seed in range(1, 5):
            world.add([*text(0, 1000), *text(seed, tail)])
            world.finish()
        return len(world.pool.archive.within(None))

    assert (archived(60), archived(400)) == (0, 2)
