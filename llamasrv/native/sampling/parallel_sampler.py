"""Samples many sequences of a forward pass in one call of `parallel_sampler.c`."""

from __future__ import annotations

import ctypes
import logging
from array import array
from collections.abc import Sequence
from ctypes import c_bool, c_int32, c_void_p
from functools import cache
from pathlib import Path

from llamasrv.errors import LlamasrvError
from llamasrv.native import raw
from llamasrv.native.context import Context
from llamasrv.native.kernels.graph import Graph
from llamasrv.native.runtime.compiler import Program
from llamasrv.native.runtime.handles import Handle

logger = logging.getLogger("llamasrv.native")

TOP_LOGITS = Path(__file__).with_name("top_logits.h")
PROGRAM = Program(Path(__file__).with_name("parallel_sampler.c"), [TOP_LOGITS])
FUNCTIONS = ("llama_get_logits_ith", "llama_sampler_apply", "llama_sampler_accept", "ggml_backend_graph_compute")
NO_CHOICE = -2
"""Stands for the token of a row in which every logit is -inf, or one is NaN or infinite."""
# One thread scans fewer logits than this in about the time that it takes to wake the others.
MIN_THREADED_LOGITS = 2**19
_ROW_FIELDS, _TOKEN_FIELD = 4, 2  # Of `struct row`.
_ALL_THREADS = -1  # GGML_N_TASKS_MAX


class _Batch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in (*FUNCTIONS, "context", "backend", "graph")),
        ("n_vocab", c_int32),
        ("n_rows", c_int32),
        ("rows", c_void_p),
        ("next_row", c_int32),
    )


@cache
def _library() -> ctypes.CDLL | None:
    try:
        with PROGRAM.built() as path:
            return ctypes.CDLL(str(path))
    except (LlamasrvError, OSError) as error:
        logger.warning("Sampling one sequence at a time, which is slower under load. %s", error)
        return None


class ParallelSampler:
    """Samples from a context's last forward pass. Only the thread that decodes may use it, and it changes the rows."""

    def __init__(self, context: Context, library: ctypes.CDLL) -> None:
        self._context = context
        self._min_threaded_rows = max(2, MIN_THREADED_LOGITS // context.model.vocab.size)
        # Giving up the GIL for a millisecond would let the server's event loop keep it for several.
        self._sample_batch = ctypes.PYFUNCTYPE(None, c_void_p, c_void_p, c_int32, c_bool)(("sample_batch", library))
        self._graph = graph = Graph(context.n_threads, context.executor)
        self._backend = Handle(graph.backend, lambda _: graph.close())
        self._n_threads = context.n_threads
        self._batch = batch = _Batch(*(ctypes.cast(getattr(raw, name), c_void_p) for name in FUNCTIONS))
        self._address = ctypes.addressof(batch)
        work = ctypes.cast(library.sample_rows, c_void_p)
        node = graph.node(raw.ggml_custom_4d, raw.GGML_TYPE_F32, 1, 1, 1, 1, None, 0, work, _ALL_THREADS, self._address)
        batch.context, batch.backend, batch.graph = context._handle._as_parameter_, graph.backend, graph.prepare(node)
        batch.n_vocab = context.model.vocab.size
        self._rows: list[int] = []
        self._n_sequences = 0

    @classmethod
    def of(cls, context: Context) -> ParallelSampler | None:
        """Return one for `context`, or None if there is no C compiler to build it with."""
        library = _library()
        return cls(context, library) if library else None

    def add(self, sampler: int, index: int, draft: Sequence[int]) -> None:
        """Queue one sequence's rows: the one at batch `index`, and one after each token of its `draft`.

        `sampler` is the `address` of a `BatchSampler`, which must stay alive until `sample` has returned.
        """
        for token in draft:
            self._rows += sampler, index, token, 0
            index += 1
        self._rows += sampler, index, -1, 0
        self._n_sequences += 1

    def sample(self) -> array[int]:
        """Return a token for each queued row. A sequence's are valid up to the first that differs from its draft."""
        rows, self._rows = array("q", self._rows), []
        n_rows, _alive = len(rows) // _ROW_FIELDS, self._context._handle
        n_threads, self._n_sequences = self.threads_for(self._n_sequences, n_rows), 0
        if 1 < n_threads != self._n_threads:
            self._n_threads = n_threads
            self._graph.set_threads(n_threads)
        self._sample_batch(self._address, rows.buffer_info()[0], n_rows, n_threads > 1)
        return rows[_TOKEN_FIELD::_ROW_FIELDS]

    def threads_for(self, n_sequences: int, n_rows: int) -> int:
        """Return how many threads sample a batch. One thread samples all of a sequence's rows."""
        context = self._context
        if context.model.is_wholly_on_gpus:
            # The threads have slept through the pass, so each must be worth waking. ggml's would also spin and stall.
            return max(1, min(context.n_threads, n_sequences // self._min_threaded_rows)) if context.executor else 1
        # Where other models have some of the cores, a full team of ggml's threads would stall them all.
        has_all_cores = context._threads_in_use == context.n_threads
        return context.n_threads if n_rows >= self._min_threaded_rows and has_all_cores else 1
