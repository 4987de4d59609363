"""Times one matmul against another on this machine, and caches the results on disk."""

from __future__ import annotations

import hashlib
import json
import math
import statistics
from collections.abc import Callable
from functools import cache
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any

from llamasrv._cache import build_once, cache_dir
from llamasrv.errors import ModelError
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.kernels import amx
from llamasrv.native.kernels.build import KernelLibrary, program, weight_types
from llamasrv.native.kernels.executor import Executor, NodeKind
from llamasrv.native.kernels.graph import Graph

FORMAT_VERSION = 1
SHAPE = 2048, 1024
# Single-token decoding; speculative decoding or a few concurrent requests; and prefill.
BATCH_SIZES = 1, 8, 64
ROUNDS = 6
MAX_ATTEMPTS = 3


def folder() -> Path:
    """Return the folder of the cached measurements."""
    return cache_dir() / "native" / "matmul-speed"


def ratio(first: tuple[Graph, Any], second: tuple[Graph, Any], clock: Callable[[], float] = perf_counter) -> float:
    """Return how many times as fast the first node is as the second, each on its graph's backend."""
    prepared = [(graph, graph.prepare(node)) for graph, node in (first, second)]
    seconds = [math.inf, math.inf]
    # The two alternate, so that a drift in the machine's speed affects both.
    for _ in range(ROUNDS):
        for side, (graph, node) in enumerate(prepared):
            start = clock()
            graph.run(node)
            seconds[side] = min(seconds[side], clock() - start)
    return seconds[1] / seconds[0]


def measure_speedup(library: KernelLibrary, type_: int) -> float:
    """Return how many times as fast our matmul is as ggml's best, as the geometric mean over `BATCH_SIZES`.

    It is the CPU time of one thread, which other programs on the machine hardly change.
    """
    amx.disable_if_broken()
    with Graph() as graph, Graph(executor=Executor(library, [NodeKind(raw.GGML_OP_MUL_MAT, type_)])) as own:
        plain = graph.random(type_, SHAPE)
        repacked = graph.random(type_, SHAPE, graph.repacking_buffer_type(type_, SHAPE))
        speedups = []
        for size in BATCH_SIZES:
            inputs = graph.random(raw.GGML_TYPE_F32, (SHAPE[0], size))
            ours, theirs = (graph.node(raw.ggml_mul_mat, weights, inputs) for weights in (plain, repacked))
            speedups.append(ratio((own, ours), (graph, theirs), thread_time))
    return statistics.geometric_mean(speedups)


@cache
def speedup(library: KernelLibrary, type_: int) -> float:
    """Return `measure_speedup`, cached for each processor, and each build of the kernels and of llama.cpp."""

    def measure() -> float:
        best = 0.0
        # Measure again if ours is slower, or one bad moment on the machine would turn it off permanently.
        for _ in range(MAX_ATTEMPTS):
            if (best := max(best, measure_speedup(library, type_))) >= 1:
                break
        return best

    name, code = raw.ggml_type_name(type_).decode(), program(library.build, weight_types()[type_]).file_name()
    return cached(name, (code, amx.disable_if_broken()), measure)


def cached(name: str, subject: object, measure: Callable[[], float]) -> float:
    """Return a speed-up, which is measured once for each `subject`, processor and build of llama.cpp."""
    processor = machine.cpuinfo_field("model name", "CPU part"), sorted(machine.cpu_flags())
    key = repr((FORMAT_VERSION, processor, subject, machine.build_features()))
    path = folder() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    try:
        build_once(path, lambda file: file.write_text(json.dumps({"version": FORMAT_VERSION, "speedup": measure()})))
        return float(json.loads(path.read_bytes())["speedup"])
    except (ModelError, OSError, ValueError, LookupError, TypeError):  # A read-only cache, or a damaged file.
        return measure()
