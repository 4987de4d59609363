"""The scheduler and the KV cache, without weights, against a memory that really keeps cells."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv.engine.sched.batch_planner import BatchPlanner
from llamasrv.engine.sched.prefill_split import PrefillSplit
from llamasrv.engine.sched.scheduler import LOOKAHEAD
from tests.support.simulation import Simulation, text


def text_or_image(seed, count):
    """Two images differ only in their last cell, and text follows them as it does in a template."""
    return text(seed, count) if seed < 3 else [255, *[200] * max(0, count - 3), 201 + seed % 2, 0]


arrivals = st.tuples(
    st.lists(st.tuples(st.integers(0, 4), st.sampled_from([1, 5, 20, 60])), min_size=1, max_size=3),
    st.integers(1, 80),
    st.fixed_dictionaries(
        {"scored": st.booleans(), "is_seeded": st.booleans(), "scope": st.sampled_from("aab")},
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


@given(rolls_back=st.booleans(), is_seeded=st.booleans())
def test_a_sequence_that_reuses_no_prefix_still_leaves_its_own(rolls_back, is_seeded):
    sim, cached = Simulation(n_ctx=1000, cache_bytes=10_000, rolls_back=rolls_back), []
    for reuse_prefix in (False, False, True):
        sequence = sim.add(text(0, 200), is_seeded=is_seeded)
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


def test_a_seeded_sequence_reuses_only_the_chunks_that_a_cold_run_would_compute():
    cold = Simulation(n_ctx=1000)
    cold.add(text(0, 200), is_seeded=True)
    warm = Simulation(n_ctx=1000, cache_bytes=10_000)
    for prompt, is_seeded in [(text(0, 150), True), (text(0, 190), False), (text(5, 80), False)]:
        warm.add(prompt, is_seeded=is_seeded)
        warm.finish()
    warm.batches.clear()
    sequence = warm.add(text(0, 200), is_seeded=True)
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


def test_a_prompt_is_not_cut_small_where_each_chunk_uploads_the_weights():
    sim = Simulation(n_ctx=4096, n_batch=1024)
    sim.planner = BatchPlanner(sim.scheduler, None, uploads_weights=True)
    sim.planner.budget.observe(512, 60)
    sim.add(text(1, 10), max_tokens=50)
    sim.step()
    sim.add(text(2, 2000))
    sim.step()
    assert sim.batches[-1] == [(10, 1), (0, 1023)]


@pytest.mark.parametrize(("seconds", "chunk"), [(0.5, 256), (60, 64)])
def test_beside_a_stream_a_prompt_is_cut_into_chunks_of_a_quarter_second(seconds, chunk):
    sim = Simulation(n_ctx=4096, n_batch=512)
    sim.planner.budget.observe(512, seconds)
    sim.add(text(1, 10), max_tokens=50)
    sim.step()
    sim.add(text(2, 2000))
    sim.step()
    assert sim.batches[-1] == [(10, 1), (0, chunk)]


@pytest.mark.parametrize(("is_seeded", "n_together"), [(False, 3), (True, 20)])
def test_a_slow_request_sits_out_steps_unless_all_are_seeded(is_seeded, n_together):
    sim = Simulation()
    sim.add(text(1, 5), max_tokens=20, is_seeded=is_seeded)
    sim.add(text(2, 5), max_tokens=20, is_seeded=is_seeded, seconds=0.19)
    assert sum(len(batch) == 2 for batch in sim.finish().batches) == n_together
