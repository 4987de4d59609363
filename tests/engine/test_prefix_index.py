from array import array
from itertools import takewhile
from operator import eq

from hypothesis import given
from hypothesis import strategies as st

from llamasrv.engine.kv import prefix_index
from llamasrv.engine.kv.prefix_index import PrefixIndex
from tests.support.simulation import Simulation, text

# Few distinct tokens after heads of several lengths, so that keys are often equal or prefixes of one another.
keys = st.builds(
    lambda head, tail: array("i", [7] * head + tail),
    st.sampled_from([0, 6, 20]),
    st.lists(st.integers(-1, 1), max_size=5),
)
scopes = st.sampled_from([None, "other"])


@given(st.lists(st.tuples(st.integers(0, 9), scopes, st.none() | keys), max_size=40), keys)
def test_every_common_prefix_is_found_and_the_longest_first(changes, wanted):
    index, held = PrefixIndex(), {}
    for value, scope, key in changes:
        held.pop(value, None)
        if key is None:
            index.discard(value)
        else:
            index.put(value, scope, key)
            held |= {value: key} if scope is None else {}
    found = list(index.nearest(None, wanted))
    expected = [(sum(takewhile(bool, map(eq, key, wanted))), value) for value, key in held.items()]
    assert sorted(found) == sorted(pair for pair in expected if pair[0])
    assert [common for common, _ in found] == sorted((common for common, _ in found), reverse=True)


def test_an_admission_compares_as_few_prompts_among_many_slots_and_entries(monkeypatch):
    def comparisons(n_cached):
        sim, calls = Simulation(n_ctx=2**15, n_seq=n_cached // 2, cache_bytes=2**20), []
        for seed in range(1, n_cached + 1):
            sim.add(text(0, 20) + text(seed, 60), max_tokens=1)
            sim.finish()
        assert len(sim.kv_cache.host_cache.in_scope(None)) == n_cached // 2
        sequence = sim.add(text(0, 20) + text(1, 60) + text(0, 5))
        with monkeypatch.context() as patch:
            compare = prefix_index.common_prefix
            patch.setattr(prefix_index, "common_prefix", lambda *given: calls.append(1) or compare(*given))
            sim.scheduler.admit()
        assert sequence.cached == 80
        return len(calls)

    assert comparisons(8) <= 12
    assert comparisons(128) <= 12


def test_a_prompt_shares_what_a_running_sequence_has_generated():
    sim = Simulation()
    running = sim.add(text(1, 30), max_tokens=60)
    for _ in range(20):
        sim.step()
    later = sim.add([*running.tokens[:45], 9, 9])
    sim.finish()
    assert later.cached == 45
