"""The matmul kernel against NumPy, on weights that the `gguf` package dequantizes."""

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv.native import raw
from tests.kernels.nodes import MIN_AMX_TOKENS, Type, node, seeds, tensor, thread_counts

# The quantized types, with the byte offsets of the float16 scales in a block. All other bytes may hold anything.
SCALE_OFFSETS = {
    **{type_: [0] for type_ in (Type.Q8_0, Type.Q5_0, Type.Q4_0, Type.IQ4_NL, Type.IQ4_XS)},
    **{type_: [0] for type_ in (Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S)},
    **{type_: [0, 2] for type_ in (Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K)},
    Type.Q2_K: [80, 82],
    Type.Q3_K: [108],
    Type.Q6_K: [208],
    Type.MXFP4: [],
}
PREC_F32, PREC_BF16, PREC_Q8 = 10, 15, 30
WEIGHT_TYPES = [*SCALE_OFFSETS, Type.F32, Type.F16, Type.BF16]
token_counts = st.integers(1, 20) | st.integers(32, 70) | st.just(300)
each_type = pytest.mark.parametrize("type_", WEIGHT_TYPES, ids=lambda type_: type_.name)


def block_size(type_):
    return max(16, gguf.GGML_QUANT_SIZES[type_][0])


def random_weights(random, type_, rows, blocks):
    if type_ not in SCALE_OFFSETS:
        return gguf.quantize(random.normal(size=(rows, 16 * blocks)).astype(np.float32), type_).view(np.uint8)
    weights = random.integers(0, 256, (rows, blocks, gguf.GGML_QUANT_SIZES[type_][1]), np.uint8)
    for at in SCALE_OFFSETS[type_]:
        weights[..., at : at + 2] = random.normal(0, 0.01, (rows, blocks, 1)).astype(np.float16).view(np.uint8)
    if type_ == Type.MXFP4:
        weights[..., 0] = random.choice([0, 1, 2, *range(115, 130)], (rows, blocks))
    return weights.reshape(rows, -1)


def random_inputs(random, shape):
    inputs = random.normal(size=shape) * 10 ** random.uniform(-2, 3, (*shape[:-1], 1))
    inputs.reshape(-1, shape[-1])[0, :256] = 0
    return inputs.astype(np.float32)


def quantize_like_kernel(inputs, type_):
    """Round the inputs as a quantized matmul does, here and in ggml: to int8, in blocks as long as the weights'."""
    if type_ not in SCALE_OFFSETS:
        return inputs.astype(float)
    blocks = inputs.reshape(-1, block_size(type_))
    amax = np.abs(blocks).max(axis=1, keepdims=True)
    levels = np.rint(blocks * (np.float32(127) / np.where(amax, amax, 1)))
    return (levels * amax.astype(float) / 127).reshape(inputs.shape)


def matmul(type_, weights, inputs):
    return node(raw.GGML_OP_MUL_MAT, (*inputs.shape[:-1], weights.shape[-2]), [tensor(weights, type_), tensor(inputs)])


def expert_matmul(type_, weights, inputs, ids):
    sources = [tensor(weights, type_), tensor(inputs), tensor(ids)]
    return node(raw.GGML_OP_MUL_MAT_ID, (*ids.shape, weights.shape[1]), sources)


def assert_close(result, formula, inputs, weights, tolerance=2e-6):
    magnitude = np.einsum(formula, np.abs(inputs), np.abs(weights))
    assert np.all(np.abs(result - np.einsum(formula, inputs, weights)) <= tolerance * magnitude + 1e-30)


@each_type
@settings(max_examples=15)
@given(seeds, st.integers(1, 100), st.sampled_from([1, 2, 3, 9, 19]), token_counts, thread_counts)
def test_matmul_matches_numpy_and_is_batch_invariant(compute, type_, seed, rows, blocks, tokens, threads):
    random = np.random.default_rng(seed)
    weights = random_weights(random, type_, rows, blocks)
    inputs = random_inputs(random, (tokens, blocks * block_size(type_)))
    result = compute(matmul(type_, weights, inputs), threads)
    dequantized, fewest = gguf.dequantize(weights, type_), 1
    if compute.build == "AMX" and type_ in SCALE_OFFSETS and tokens >= MIN_AMX_TOKENS:
        # Rounding to bfloat16 moves an input or a weight by up to 2**-8 of itself. Nearly all of that cancels.
        assert_close(result, "tk,rk->tr", inputs.astype(float), dequantized, tolerance=2**-7)
        exact = inputs.astype(float) @ dequantized.T
        assert np.median(np.abs(result - exact) / (np.abs(exact) + 1e-30)) < 0.005
        fewest = MIN_AMX_TOKENS
    else:
        assert_close(result, "tk,rk->tr", quantize_like_kernel(inputs, type_), dequantized)
    assert np.array_equal(result[-fewest:], compute(matmul(type_, weights, inputs[-fewest:])))


@pytest.mark.parametrize("type_", SCALE_OFFSETS, ids=lambda type_: type_.name)
def test_the_largest_levels_do_not_saturate(compute, type_):
    weights = random_weights(np.random.default_rng(0), type_, 6, 1)
    scale_bytes = [at + byte for at in SCALE_OFFSETS[type_] for byte in (0, 1)] or [0]
    weights[:, np.setdiff1d(range(weights.shape[1]), scale_bytes)] = np.uint8([0, 0x77, 0x7F, 0x80, 0x88, 0xFF])[
        :, None
    ]
    inputs = np.float32([[127], [-127], [127], [-127], [127]]).repeat(block_size(type_), 1)
    assert_close(
        compute(matmul(type_, weights, inputs)), "tk,rk->tr", inputs.astype(float), gguf.dequantize(weights, type_)
    )


@pytest.mark.parametrize("rows", [5, 7])
def test_inputs_may_have_more_dimensions_and_any_strides(compute, rows):
    random = np.random.default_rng(0)
    weights, inputs = random_weights(random, Type.Q4_K, 40, 2), random_inputs(random, (2, 3, rows, 512))
    sources = [tensor(weights, Type.Q4_K), tensor(inputs, swapped=True)]
    result = compute(node(raw.GGML_OP_MUL_MAT, (2, 3, rows, 40), sources), 3)
    assert np.array_equal(result.reshape(-1, 40), compute(matmul(Type.Q4_K, weights, inputs.reshape(-1, 512))))


@settings(max_examples=40)
@given(
    seed=seeds,
    type_=st.sampled_from(WEIGHT_TYPES),
    experts=st.integers(1, 12),
    used=st.integers(1, 4),
    tokens=st.integers(1, 20) | st.just(140),
    shares_inputs=st.booleans(),
    threads=thread_counts,
)
def test_each_token_gets_its_own_experts(compute, seed, type_, experts, used, tokens, shares_inputs, threads):
    random = np.random.default_rng(seed)
    weights = random_weights(random, type_, experts * 37, 2).reshape(experts, 37, -1)
    inputs = random_inputs(random, (tokens, 1 if shares_inputs else used, 2 * block_size(type_)))
    ids = random.integers(-1, experts, (tokens, used), np.int32)  # ggml gives zeros for -1.
    chosen = gguf.dequantize(weights, type_)[ids] * (ids >= 0)[..., None, None]
    result = compute(expert_matmul(type_, weights, inputs, ids), threads)
    assert_close(
        result, "tuk,turk->tur", quantize_like_kernel(inputs, type_).repeat(used // inputs.shape[1], 1), chosen
    )


def test_unsupported_nodes_are_left_to_ggml(compute):
    random = np.random.default_rng(0)
    weights, inputs = random_weights(random, Type.Q8_0, 32, 2), random_inputs(random, (2, 64))

    def with_param(index, value):
        result_node = matmul(Type.Q8_0, weights, inputs)
        result_node.op_params[index] = value
        return result_node

    assert compute(with_param(0, PREC_F32)) is not None
    assert compute(with_param(3, PREC_Q8)) is not None
    repacked, flagged = with_param(0, 0), with_param(0, 0)
    repacked.src[0].contents.extra = 8
    flagged.flags = 1 << 10
    declined = [
        *(with_param(index, 1) for index in range(16)),
        with_param(3, PREC_BF16),
        repacked,
        flagged,
        node(raw.GGML_OP_MUL_MAT, (2, 32), [tensor(weights, Type.Q8_0), tensor(inputs), None, tensor(inputs)]),
        matmul(Type.Q8_0, weights, inputs.astype(np.float16)),
        matmul(Type.Q8_0, weights.reshape(2, 16, -1), inputs),
        matmul(Type.Q8_1, np.zeros((32, 2 * gguf.GGML_QUANT_SIZES[Type.Q8_1][1]), np.uint8), inputs),
        matmul(None, np.zeros((32, 24), np.float16), inputs[:, :24]),
    ]
    assert [index for index, case in enumerate(declined) if compute(case) is not None] == []
