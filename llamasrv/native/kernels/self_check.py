"""Compares one small node of each kind with ggml's result, before the kernels are used for a model."""

from __future__ import annotations

import logging
from functools import cache
from typing import Any

import numpy as np

from llamasrv.native import raw
from llamasrv.native.kernels.build import KernelLibrary
from llamasrv.native.kernels.executor import Executor, NodeKind
from llamasrv.native.kernels.graph import Graph

logger = logging.getLogger("llamasrv.native")

# Relative to the result's norm. ggml rounds the queries for a q8_0 cache to eight bits, which alone costs 0.005.
TOLERANCE = 0.02
# Enough for a tile of each size, and for a short last panel or segment.
TOKENS, ROWS, WIDTH, CELLS = 7, 40, 512, 300
# Enough for the AMX kernel, in a build that has it. The node with experts then checks the other.
DENSE_TOKENS = 47
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 64
EXPERTS, EXPERTS_USED = 3, 2


def _matmul_node(graph: Graph, type_: int) -> Any:
    inputs = graph.random(raw.GGML_TYPE_F32, (WIDTH, DENSE_TOKENS))
    return graph.node(raw.ggml_mul_mat, graph.random(type_, (WIDTH, ROWS)), inputs)


def _expert_matmul_node(graph: Graph, type_: int) -> Any:
    ids = np.arange(TOKENS * EXPERTS_USED, dtype=np.int32) % EXPERTS
    return graph.node(
        raw.ggml_mul_mat_id,
        graph.random(type_, (WIDTH, ROWS, EXPERTS)),
        graph.random(raw.GGML_TYPE_F32, (WIDTH, EXPERTS_USED, TOKENS)),
        graph.tensor(ids, raw.GGML_TYPE_I32, (EXPERTS_USED, TOKENS)),
    )


def _attention_node(graph: Graph, type_: int) -> Any:
    """Return a node with every feature that the kernel supports: `kv_rows`, a mask, ALiBi, a soft cap, sinks."""
    # The first token sees few cells, so that its sinks matter.
    mask = np.where(np.arange(CELLS) <= np.linspace(1, CELLS, TOKENS)[:, None], -np.arange(CELLS) / 30, -np.inf).astype(
        np.float16
    )
    node = graph.node(
        raw.ggml_flash_attn_ext_rows,
        graph.random(raw.GGML_TYPE_F32, (HEAD_SIZE, TOKENS, HEADS)),
        graph.random(type_, (HEAD_SIZE, CELLS, KV_HEADS)),
        graph.random(type_, (HEAD_SIZE, CELLS, KV_HEADS)),
        graph.tensor(mask, raw.GGML_TYPE_F16, (CELLS, TOKENS)),
        graph.tensor(np.arange(CELLS, dtype=np.int32)[::-1], raw.GGML_TYPE_I32, (CELLS,)),
        HEAD_SIZE**-0.5,  # scale
        8.0,  # max_bias
        2.0,  # logit_softcap
    )
    raw.ggml_flash_attn_ext_add_sinks(node, graph.random(raw.GGML_TYPE_F32, (HEADS,)))
    return node


def _delta_net_node(graph: Graph, type_: int) -> Any:
    """Return a node of two sequences, with snapshots and with keys that heads share."""

    def uniform(low: float, high: float, *shape: int) -> Any:
        values = np.random.default_rng(0).uniform(low, high, shape[::-1]).astype(np.float32)
        return graph.tensor(values, type_, shape)

    queries, values = (graph.random(type_, (HEAD_SIZE, heads, TOKENS, 2)) for heads in (KV_HEADS, HEADS))
    keys = uniform(-0.2, 0.2, HEAD_SIZE, KV_HEADS, TOKENS, 2)
    gates, betas = uniform(-1, 0, 1, HEADS, TOKENS, 2), uniform(0, 1, 1, HEADS, TOKENS, 2)
    state = graph.random(type_, (HEAD_SIZE, HEAD_SIZE, HEADS, 2))
    return graph.node(raw.ggml_gated_delta_net, queries, keys, values, gates, betas, state, 3)


def _row_node(graph: Graph, type_: int) -> Any:
    """Return the end of a chain of every row operation."""
    rows, weights, factors = (graph.random(type_, shape) for shape in ((WIDTH, TOKENS), (WIDTH,), (1, TOKENS)))
    normed = graph.node(raw.ggml_mul, graph.node(raw.ggml_rms_norm, rows, 0.5), weights)
    gated = graph.node(raw.ggml_swiglu_split, graph.node(raw.ggml_scale_bias, normed, 2.0, -1.0), rows)
    return graph.node(raw.ggml_swiglu, graph.node(raw.ggml_add, graph.node(raw.ggml_mul, gated, factors), rows))


TEST_NODE_BUILDERS = {
    raw.GGML_OP_MUL_MAT: _matmul_node,
    raw.GGML_OP_MUL_MAT_ID: _expert_matmul_node,
    raw.GGML_OP_FLASH_ATTN_EXT: _attention_node,
    raw.GGML_OP_GATED_DELTA_NET: _delta_net_node,
    raw.GGML_OP_RMS_NORM: _row_node,
}


@cache
def agrees_with_ggml(library: KernelLibrary, kind: NodeKind) -> bool:
    """Return whether the kernels take a test node of this kind and match ggml's result. Log a warning if not."""
    executor = Executor(library, [kind])
    with Graph() as theirs, Graph(executor=executor) as ours:
        node = TEST_NODE_BUILDERS[kind.op](theirs, kind.type)
        expected, is_taken = theirs.compute(node), executor.takes(node)
        error = np.sqrt(np.square(ours.compute(node) - expected).sum() / np.square(expected).sum())
    if is_taken and error < TOLERANCE:
        return True
    problem = f"differs from llama.cpp's by {error:.0%}" if is_taken else "declines what this llama.cpp builds"
    logger.warning("llamasrv's %s kernel %s, so llama.cpp's runs instead. Please report this.", kind, problem)
    return False
