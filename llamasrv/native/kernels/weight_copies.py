"""BF16 copies of a GPU's quantized weights, with which its matrix units multiply wide batches faster.

A background thread times the two on the card itself, and then makes the copies one by one. F16 would overflow in some
models, such as Granite 4.0.
"""

from __future__ import annotations

import ctypes
import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from ctypes import c_bool, c_int, c_int32, c_int64, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from llamasrv.errors import LibraryError, LlamasrvError
from llamasrv.native import raw
from llamasrv.native.kernels import timing
from llamasrv.native.kernels.build import SOURCES
from llamasrv.native.kernels.graph import Graph
from llamasrv.native.runtime.compiler import Program
from llamasrv.native.runtime.handles import Owner

logger = logging.getLogger("llamasrv.native")

PROGRAM = Program(SOURCES / "weight_copies.c", [SOURCES / "backend_wrapper.h", SOURCES / "ggml_private.h"])
MAX_MATRICES = 4096
# Copies are made if they are this much faster at the first width. They then serve each later one that gains at all.
WIDTHS = (512, 256, 128, 64, 48, 32)
MIN_SPEEDUP, MIN_NARROW_SPEEDUP = 1.3, 1.05
# A matrix is converted in parts of about this many weights, which bounds the RAM that it takes and the wait to stop.
PART_WEIGHTS = 2**22


class _Matrix(ctypes.Structure):
    _fields_ = (
        ("weights", ctypes.POINTER(raw.ggml_tensor)),
        ("device", c_void_p),
        ("copy", c_void_p),
        ("min_tokens", c_int64),
    )


class _Copies(ctypes.Structure):
    _fields_ = (
        *((name, c_bool) for name in ("is_listing", "is_enabled")),
        *((name, c_int32) for name in ("n_copies", "n_matrices")),
        *((name, c_uint64) for name in ("last_graph", "last_setting")),
        ("matrices", _Matrix * MAX_MATRICES),
    )


@cache
def _functions() -> tuple[Any, Any, Any]:
    """Return `wrap_device`, `adopt_backends` and `add_copy`, which keep the GIL."""
    with PROGRAM.built() as path:
        library = ctypes.CDLL(str(path))
    return (
        ctypes.PYFUNCTYPE(c_bool, c_void_p, c_void_p)(("wrap_device", library)),
        ctypes.PYFUNCTYPE(None, c_void_p)(("adopt_backends", library)),
        ctypes.PYFUNCTYPE(None, c_void_p, c_int, c_void_p, c_int64)(("add_copy", library)),
    )


class WeightCopies(Owner):
    """The copies for one context. Create that under `adopting`, run one forward pass, and call `start`."""

    def __init__(self, model: Owner, max_bytes: Mapping[int, int]) -> None:
        """`max_bytes` is by the address of each device. Raises `LibraryError` if their backends cannot be wrapped."""
        wrap_device, self._adopt, self._add_copy = _functions()
        if not all(wrap_device(device, raw.ggml_backend_dev_backend_reg(device)) for device in max_bytes):
            raise LibraryError("This llama.cpp's devices are not laid out as the pinned one's.")
        self._max_bytes = max_bytes
        self._state = state = _Copies(is_listing=True, is_enabled=True)
        self._buffers = buffers = ExitStack()
        self._should_stop = threading.Event()
        self._thread = threading.Thread(target=self._copy_all, name="llamasrv-copies", daemon=True)
        self.n_bytes = 0
        """The size of those that are ready."""

        def free(_: int, _keep_alive: object = state) -> None:
            buffers.close()

        super().__init__(ctypes.addressof(state), free, model)

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """Wrap each of the devices' backends that this thread makes meanwhile."""
        self._adopt(self._handle)
        try:
            yield
        finally:
            self._adopt(None)

    def start(self) -> None:
        """Begin to copy the matrices that the passes so far have used."""
        self._state.is_listing = False
        self._thread.start()

    def enable(self, is_enabled: bool) -> None:
        """Say whether the next passes may use the copies. Only the thread that decodes may call it."""
        self._state.is_enabled = is_enabled

    def wait(self) -> None:
        """Wait until no more copies will be made."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def close(self) -> None:
        self._should_stop.set()
        self.wait()
        super().close()

    def _copy_all(self) -> None:
        listed = self._state.matrices[: self._state.n_matrices]
        for device, max_bytes in self._max_bytes.items():
            matrices = {index: matrix.weights for index, matrix in enumerate(listed) if matrix.device == device}
            try:
                self._copy_to(device, _fitting(matrices, max_bytes))
            except LlamasrvError as error:
                logger.warning("No more BF16 copies are made, so long prompts may be slower. %s", error)

    def _copy_to(self, device: int, matrices: dict[int, Any]) -> None:
        if not matrices:
            return
        with Graph(device=device) as trial:
            # Most of a model's weights are in matrices of about the size of the largest in its first layer.
            typical = max(list(matrices.values())[:7], key=_copy_bytes)
            copy = self._dequantized(trial, typical)
            min_tokens = copy and narrowest_gain(trial, typical, copy)
        if not min_tokens:
            return
        graph = self._buffers.enter_context(Graph(device=device))
        for index, weights in matrices.items():
            if not (copy := self._dequantized(graph, weights)):
                return
            self._add_copy(self._handle, index, copy, min_tokens)
            self.n_bytes += _copy_bytes(weights)
        logger.info("Passes of %d tokens or more use BF16 copies of %d matrices.", min_tokens, len(matrices))

    def _dequantized(self, graph: Graph, weights: Any) -> Any:
        """Return a BF16 copy of a matrix on the graph's device, or None if told to stop."""
        (width, rows, *_), row_bytes = weights.contents.ne, weights.contents.nb[1]
        dequantize = raw.ggml_to_float_t(raw.ggml_get_type_traits(weights.contents.type).contents.to_float)
        copy, step = graph.empty(raw.GGML_TYPE_BF16, (width, rows)), max(1, PART_WEIGHTS // width)
        quantized = np.empty(step * row_bytes, np.uint8)
        floats, rounded = (ctypes.c_float * (step * width))(), (ctypes.c_uint16 * (step * width))()
        for first in range(0, rows, step):
            if self._should_stop.is_set():
                return None
            count = min(step, rows - first)
            raw.ggml_backend_tensor_get(weights, quantized.ctypes.data, first * row_bytes, count * row_bytes)
            dequantize(quantized.ctypes.data, floats, count * width)
            raw.ggml_fp32_to_bf16_row(floats, rounded, count * width)
            raw.ggml_backend_tensor_set(copy, rounded, 2 * first * width, 2 * count * width)
        return copy


def narrowest_gain(graph: Graph, weights: Any, copy: Any) -> int | None:
    """Return the fewest tokens from which `copy` is faster than `weights`, or None if it is not worth its memory."""
    narrowest = None
    for tokens in WIDTHS:
        inputs = graph.random(raw.GGML_TYPE_F32, (weights.contents.ne[0], tokens))
        with_copy, without = (graph.node(raw.ggml_mul_mat, matrix, inputs) for matrix in (copy, weights))
        needed = MIN_NARROW_SPEEDUP if narrowest else MIN_SPEEDUP
        if not graph.supports(with_copy) or timing.ratio((graph, with_copy), (graph, without)) < needed:
            break
        narrowest = tokens
    return narrowest


def _copy_bytes(weights: Any) -> int:
    return int(2 * weights.contents.ne[0] * weights.contents.ne[1])


def _fitting(matrices: dict[int, Any], max_bytes: int) -> dict[int, Any]:
    """Return the matrices whose copies fit, in the order of the graph."""
    chosen = {}
    for index, weights in matrices.items():
        if _copy_bytes(weights) <= max_bytes:
            chosen[index] = weights
            max_bytes -= _copy_bytes(weights)
    return chosen
