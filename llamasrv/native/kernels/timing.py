"""Measures our matmul against ggml's on this machine, for one weight type, and caches the result on disk."""

from __future__ import annotations

import hashlib
import json
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from time import perf_counter

from llamasrv._cache import build_once, cache_dir
from llamasrv.errors import ModelError
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.kernels import amx
from llamasrv.native.kernels.build import KernelLibrary
from llamasrv.native.kernels.dispatcher import Dispatcher, NodeKind
from llamasrv.native.kernels.graph import Graph

FORMAT_VERSION = 1
WIDTH = 2048
# With too few rows for its threads, a node's time would be mostly their synchronization.
ROWS_PER_THREAD, MIN_ROWS, MAX_ROWS = 512, 4096, 16384
# Single-token decoding; speculative decoding or a few concurrent requests; and prefill.
BATCH_SIZES = 1, 8, 64
ROUNDS = 4
MAX_ATTEMPTS = 3


def folder() -> Path:
    """Return the folder of the cached measurements."""
    return cache_dir() / "native" / "matmul-speed"


def _seconds_to_run(graph: Graph, prepared: int) -> float:
    start = perf_counter()
    graph.run(prepared)
    return perf_counter() - start


def measure_speedup(library: KernelLibrary, type_: int, n_threads: int) -> float:
    """Return how many times as fast our matmul is as ggml's best, as the geometric mean over `BATCH_SIZES`."""
    amx.disable_if_broken()
    dispatcher = Dispatcher(library, [NodeKind(raw.GGML_OP_MUL_MAT, type_)], n_threads)
    with Graph(n_threads) as graph:
        shape = WIDTH, min(MAX_ROWS, max(MIN_ROWS, ROWS_PER_THREAD * n_threads))
        plain = graph.random(type_, shape)
        repacked = graph.random(type_, shape, graph.repacking_buffer_type(type_, shape))
        speedups = []
        for size in BATCH_SIZES:
            inputs = graph.random(raw.GGML_TYPE_F32, (WIDTH, size))
            ours = graph.node(raw.ggml_mul_mat, plain, inputs)
            theirs = graph.node(raw.ggml_mul_mat, repacked, inputs)
            dispatcher.try_take(ours)
            our_graph, their_graph = graph.prepare(ours), graph.prepare(theirs)
            our_seconds = their_seconds = math.inf
            # The two alternate, so that a drift in the machine's speed affects both.
            for _ in range(ROUNDS):
                our_seconds = min(our_seconds, _seconds_to_run(graph, our_graph))
                their_seconds = min(their_seconds, _seconds_to_run(graph, their_graph))
            speedups.append(their_seconds / our_seconds)
    return statistics.geometric_mean(speedups)


@cache
def speedup(library: KernelLibrary, type_: int) -> float:
    """Return `measure_speedup`, cached for each processor, core count, and build of the kernels and of llama.cpp."""
    n_threads = machine.usable_cores()

    def measure() -> float:
        best = 0.0
        # OpenMP keeps a team for each calling thread until that thread ends, and an idle team slows the others.
        with ThreadPoolExecutor(1, "llamasrv-timing") as pool:
            # Measure again if ours is slower, or one busy moment on the machine would turn it off permanently.
            for _ in range(MAX_ATTEMPTS):
                best = max(best, pool.submit(measure_speedup, library, type_, n_threads).result())
                if best >= 1:
                    break
        return best

    processor = machine.cpuinfo_field("model name", "CPU part"), sorted(machine.cpu_flags())
    build = machine.build_features(), amx.disable_if_broken()
    key = repr((FORMAT_VERSION, processor, n_threads, library.file_name, build))
    path = folder() / f"{raw.ggml_type_name(type_).decode()}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    try:
        build_once(path, lambda file: file.write_text(json.dumps({"version": FORMAT_VERSION, "speedup": measure()})))
        return float(json.loads(path.read_bytes())["speedup"])
    except (ModelError, OSError, ValueError, LookupError, TypeError):  # A read-only cache, or a damaged file.
        return measure()
