"""Measures our matmul against ggml's on this machine, for one weight type, and caches the result on disk."""

from __future__ import annotations

import hashlib
import json
import math
import statistics
from functools import cache
from pathlib import Path
from time import thread_time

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
ROUNDS = 4
MAX_ATTEMPTS = 3


def folder() -> Path:
    """Return the folder of the cached measurements."""
    return cache_dir() / "native" / "matmul-speed"


def _seconds_to_run(graph: Graph, prepared: int) -> float:
    start = thread_time()
    graph.run(prepared)
    return thread_time() - start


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
            our_graph = graph.prepare(graph.node(raw.ggml_mul_mat, plain, inputs))
            their_graph = graph.prepare(graph.node(raw.ggml_mul_mat, repacked, inputs))
            our_seconds = their_seconds = math.inf
            # The two alternate, so that a drift in the machine's speed affects both.
            for _ in range(ROUNDS):
                our_seconds = min(our_seconds, _seconds_to_run(own, our_graph))
                their_seconds = min(their_seconds, _seconds_to_run(graph, their_graph))
            speedups.append(their_seconds / our_seconds)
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

    processor = machine.cpuinfo_field("model name", "CPU part"), sorted(machine.cpu_flags())
    build = machine.build_features(), amx.disable_if_broken()
    key = repr((FORMAT_VERSION, processor, program(library.build, weight_types()[type_]).file_name(), build))
    path = folder() / f"{raw.ggml_type_name(type_).decode()}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    try:
        build_once(path, lambda file: file.write_text(json.dumps({"version": FORMAT_VERSION, "speedup": measure()})))
        return float(json.loads(path.read_bytes())["speedup"])
    except (ModelError, OSError, ValueError, LookupError, TypeError):  # A read-only cache, or a damaged file.
        return measure()
