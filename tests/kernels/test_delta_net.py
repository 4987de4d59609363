"""The gated delta rule, against NumPy in double precision."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv.native import raw
from tests.kernels.nodes import node, seeds, tensor, thread_counts

counts = st.integers(1, 3)


def delta_net(sources, n_snapshots):
    """Return the node, whose sources have the axes sequence, token, head and element."""
    n_sequences, n_tokens, n_heads, size = sources[2].shape
    rows = (n_tokens + size * n_snapshots) * n_sequences
    result = node(
        raw.GGML_OP_GATED_DELTA_NET, (1, 1, rows, n_heads * size), [tensor(s.astype(np.float32)) for s in sources]
    )
    result.op_params[0] = n_snapshots
    return result


@settings(max_examples=30)
@given(seeds, st.sampled_from([16, 48, 128]), counts, st.integers(1, 9), counts, counts, st.booleans(), thread_counts)
def test_outputs_and_snapshots(
    compute, seed, size, n_sequences, n_tokens, group, n_snapshots, has_gate_vectors, threads
):
    random, lead = np.random.default_rng(seed), (n_sequences, n_tokens)
    queries, keys = random.normal(0, size**-0.5, (2, *lead, 2, size))
    values, betas = random.normal(size=(*lead, 2 * group, size)), random.random((*lead, 2 * group, 1))
    gates = -random.random((*lead, 2 * group, size if has_gate_vectors else 1))
    state = random.normal(size=(n_sequences, 2 * group, size, size))
    result = compute(delta_net([queries, keys, values, gates, betas, state], n_snapshots), threads).ravel()
    outputs, states = [], []
    for token in range(n_tokens):
        query, key = (np.tile(source[:, token], (1, group, 1))[:, :, None] for source in (queries, keys))
        state = state * np.exp(gates[:, token, :, None])
        state = state + ((values[:, token] - (state * key).sum(-1)) * betas[:, token])[..., None] * key
        outputs.append((state * query).sum(-1) / size**0.5)
        states.insert(0, state)
    expected = np.concatenate([np.stack(outputs, 1).ravel(), np.ravel(states[:n_snapshots])])
    np.testing.assert_allclose(result[: expected.size], expected, atol=1e-4)
    assert np.isnan(result[expected.size :]).all(), "snapshots from before the first token belong to the caller"


def test_a_size_that_it_cannot_take_is_declined(compute):
    for size in (24, 272):
        rows, scalars = np.zeros((1, 1, 1, size)), np.zeros((1, 1, 1, 1))
        assert compute(delta_net([rows, rows, rows, scalars, scalars, np.zeros((1, 1, size, size))], 1)) is None
