"""Tries a GPU with a matmul: whether this build of llama.cpp can compute on it, and whether it beats the CPU."""

from __future__ import annotations

import statistics
from functools import cache

import numpy as np

from llamasrv.errors import LibraryError
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.devices.machine import Gpu
from llamasrv.native.kernels import selection, timing
from llamasrv.native.kernels.graph import Graph

WEIGHT_TYPE = raw.GGML_TYPE_Q4_K
# A processor's cache must not hold the timed matrix, since it does not hold a model either.
SMALL_SHAPE, LARGE_SHAPE = (256, 64), (4096, 32768)
# Backends round their inputs differently. A wrong result is off by about the size of the result itself.
MAX_RELATIVE_ERROR = 0.05


def check_results(gpu: Gpu) -> None:
    """Raise if the GPU multiplies wrongly. A build that has no code for the card ends the process instead."""
    for tokens in timing.BATCH_SIZES:
        results = []
        for device in (gpu.address, None):
            with Graph(device=device) as graph:
                weights, inputs = graph.random(WEIGHT_TYPE, SMALL_SHAPE), _inputs(graph, SMALL_SHAPE, tokens)
                results.append(graph.compute(graph.node(raw.ggml_mul_mat, weights, inputs)))
        found, expected = results
        if not np.linalg.norm(found - expected) < MAX_RELATIVE_ERROR * np.linalg.norm(expected):
            raise LibraryError(f"{gpu.name} gives a wrong result for a matmul.")


def is_worth_using(gpu: Gpu) -> bool:
    """Return whether a GPU is discrete, or else measures faster than the CPU whose memory it shares."""
    return not gpu.is_integrated or speedup_over_cpu(gpu.address, (gpu.backend, gpu.name)) > 1


@cache
def speedup_over_cpu(device: int, description: tuple[str, str]) -> float:
    """Return how many times as fast the device's matmul is as the CPU's, with our kernels where they run."""
    n_threads = machine.usable_cores()

    def measure() -> float:
        with Graph(device=device) as gpu, Graph(n_threads, selection.new_executor([WEIGHT_TYPE])) as cpu:
            matrices = [(graph, graph.random(WEIGHT_TYPE, LARGE_SHAPE)) for graph in (gpu, cpu)]
            speedups = []
            for tokens in timing.BATCH_SIZES:
                on_gpu, on_cpu = (
                    (graph, graph.node(raw.ggml_mul_mat, weights, _inputs(graph, LARGE_SHAPE, tokens)))
                    for graph, weights in matrices
                )
                speedups.append(timing.ratio(on_gpu, on_cpu))
        return statistics.geometric_mean(speedups)

    return timing.cached("gpu", (description, n_threads), measure)


def _inputs(graph: Graph, shape: tuple[int, int], tokens: int) -> object:
    return graph.random(raw.GGML_TYPE_F32, (shape[0], tokens))
