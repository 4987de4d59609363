"""The flash attention kernel against NumPy."""

import gguf
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv.native import raw
from tests.kernels.nodes import Type, node, seeds, tensor, thread_counts

SCALE = 0.125
CACHE_TYPES = st.sampled_from([Type.F16, Type.F16, Type.Q8_0, Type.Q4_0])
# A quantized cache is an array of bytes, whose dtype's metadata has its type.
BYTES = {type_: np.dtype(np.uint8, metadata={"type": type_}) for type_ in (Type.Q8_0, Type.Q4_0)}


def quantized_type(cache):
    return cache.dtype.metadata and cache.dtype.metadata["type"]


def attention(queries, keys, values, mask, *, cells=None, sinks=None, softcap=0.0, max_bias=0.0):
    """Return a flash attention node. Each array's axes are slice, head, row and width."""
    slices, heads, tokens, _ = queries.shape
    # In llama.cpp's cache a row holds all heads.
    cache = [tensor(part, quantized_type(part), swapped=True) for part in (keys, values)]
    optional = [None if part is None else tensor(part) for part in (mask, sinks, cells)]
    shape = slices, tokens, heads, cache[1].ne[0]
    result_node = node(raw.GGML_OP_FLASH_ATTN_EXT, shape, [tensor(queries), *cache, *optional])
    result_node.op_params[:3] = np.float32([SCALE, max_bias, softcap]).view(np.int32).tolist()
    return result_node


def random_mask(random, pattern, slices, tokens, columns):
    shape, column = (slices, 1, tokens, columns), np.arange(columns)
    position = columns - tokens + np.arange(tokens)[:, None]
    visible = {
        "sparse": random.random(shape) < 0.01,
        "half": random.random(shape) < 0.5,
        "causal": column <= position,
        "window": (column <= position) & (column > position - 40),
        "three sequences": (column <= position) & (column % 3 == np.arange(tokens)[:, None] * 3 // tokens),
        "shared prefix": (column < columns * 0.6) | (column % 3 == np.arange(tokens)[:, None] * 3 // tokens),
    }[pattern]
    return np.where(visible, random.normal(size=shape), -np.inf).astype(np.float16)


def operands(
    seed, slices=1, kv_heads=1, group=1, tokens=1, widths=(64, 64), columns=256, pattern="half", types=(Type.F16,) * 2
):
    random = np.random.default_rng(seed)
    queries = random.normal(0, 10 ** random.uniform(-1, 1.5), (slices, kv_heads * group, tokens, widths[0]))
    cache = [random.normal(size=(1, kv_heads, columns, width)).astype(np.float32) for width in widths]
    types = [type_ if width % 32 == 0 else Type.F16 for type_, width in zip(types, widths, strict=True)]
    cache = [
        gguf.quantize(part, type_).view(BYTES.get(type_, np.float16)) for part, type_ in zip(cache, types, strict=True)
    ]
    mask = random_mask(random, pattern, slices, tokens, columns)
    return queries.astype(np.float32), *cache, mask


def reference_attention(queries, keys, values, mask, cells, sinks, softcap, max_bias=0):
    group = queries.shape[1] // keys.shape[1]
    keys, values = (gguf.dequantize(part, quantized_type(part) or Type.F16) for part in (keys, values))
    keys, values = (part[0][:, cells].swapaxes(0, 1).repeat(group, 1).astype(float) for part in (keys, values))
    scores = SCALE * np.einsum("shtw,shcw->shtc", queries, keys)
    # ALiBi's slopes, for a number of heads that need not be a power of two.
    power = 2 ** int(np.log2(heads := queries.shape[1]))
    exponents = np.r_[np.arange(1, power + 1) / power, np.arange(1, 2 * (heads - power), 2) / (2 * power)]
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + 2 ** (
        -max_bias * exponents[:, None, None]
    ) * mask
    sinks = np.full(queries.shape[1], -1e9) if sinks is None else sinks
    scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))], axis=3)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    return np.einsum("shtc,shcw->sthw", weights[..., :-1] / weights.sum(axis=3, keepdims=True), values)


@settings(max_examples=80)
@given(
    seed=seeds,
    threads=thread_counts,
    has_cells=st.booleans(),
    has_sinks=st.booleans(),
    softcap=st.sampled_from([0, 5, 50]),
    slices=st.integers(1, 3) | st.just(9),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 9),
    tokens=st.integers(1, 12) | st.just(40),
    widths=st.sampled_from([(16, 16), (64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256)]),
    columns=st.sampled_from([7, 48, 256, 300, 600]),
    pattern=st.sampled_from(["sparse", "half", "causal", "window", "three sequences", "shared prefix"]),
    types=st.tuples(CACHE_TYPES, CACHE_TYPES),
    max_bias=st.sampled_from([0, 8]),
)
def test_attention_matches_numpy(compute, seed, threads, has_cells, has_sinks, softcap, max_bias, **shape):
    queries, keys, values, mask = operands(seed, **shape)
    random = np.random.default_rng(seed)
    cells = np.tile(np.arange(shape["columns"], dtype=np.int32), (shape["slices"], 1))
    if has_cells:  # The slices have a prefix in common, of any length.
        cells, shared = cells[:, random.permutation(shape["columns"])], random.integers(shape["columns"])
        cells[:, shared:] = random.permuted(cells[:, shared:], axis=1)
    sinks = random.normal(0, 3, queries.shape[1]).astype(np.float32) if has_sinks else None
    expected = reference_attention(queries, keys, values, mask, cells, sinks, softcap, max_bias)
    # Cells that are masked for every token may hold anything, and ggml pads its lists with -1.
    is_seen = np.isfinite(mask).any(axis=(1, 2))
    for part in (keys, values):
        part.view(np.uint8)[:, :, np.setdiff1d(cells, cells[is_seen])] = 0xFF
    listed = np.where(is_seen, cells, -1) if has_cells else None
    features = {"cells": listed, "sinks": sinks, "softcap": softcap, "max_bias": max_bias}
    result = compute(attention(queries, keys, values, mask, **features), threads)
    np.testing.assert_allclose(result, expected, atol=2e-4)


def test_without_a_mask_every_token_sees_every_cell(compute):
    queries, keys, values, mask = operands(0, kv_heads=3, tokens=70, columns=300)
    expected = reference_attention(queries, keys, values, np.zeros_like(mask), np.arange(300)[None], None, 0)
    np.testing.assert_allclose(compute(attention(queries, keys, values, None), 2), expected, atol=2e-4)


def test_the_largest_heads_and_groups_fit(compute):
    queries, keys, values, mask = arrays = operands(0, group=128, tokens=3, widths=(576, 512), columns=300)
    expected = reference_attention(queries, keys, values, mask, np.arange(300)[None], None, 0)
    np.testing.assert_allclose(compute(attention(*arrays), 2), expected, atol=5e-4)


@settings(max_examples=10)
@given(seeds, thread_counts, st.integers(0, 99))
def test_a_token_gets_the_same_result_alone_as_in_a_prompt(compute, seed, threads, token):
    queries, keys, values, mask = operands(seed, kv_heads=2, group=3, tokens=100, columns=560, pattern="causal")
    alone = compute(attention(queries[:, :, [token]], keys, values, mask[:, :, [token]]), threads)
    assert np.array_equal(alone, compute(attention(queries, keys, values, mask), 2)[:, [token]])


def test_unsupported_nodes_are_left_to_ggml(compute):
    queries, keys, values, mask = usual = operands(0, group=2)

    def with_param(index):
        result_node = attention(*usual)
        result_node.op_params[index] = 1
        return result_node

    extra_source = attention(*usual)
    extra_source.src[6] = extra_source.src[0]
    extra_source.sources.append(extra_source.sources[0])
    declined = [
        *map(with_param, [3, *range(5, 16)]),
        extra_source,
        attention(*operands(0, widths=(72, 72))),
        attention(*operands(0, widths=(592, 64))),
        attention(*operands(0, group=129)),
        attention(queries, keys.astype(np.float32), values, mask),
        attention(queries, keys, values.astype(np.float32), mask),
        attention(queries, keys, values, mask.repeat(2, 1)),
        attention(*(part.repeat(2, 0) for part in usual)),
    ]
    assert [index for index, case in enumerate(declined) if compute(case) is not None] == []
