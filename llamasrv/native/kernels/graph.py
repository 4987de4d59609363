"""Small ggml graphs outside a model: to check and time kernels and devices, or to run other work on our threads."""

from __future__ import annotations

import ctypes
from contextlib import ExitStack, nullcontext
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamasrv.errors import ModelError
from llamasrv.native import raw
from llamasrv.native.kernels.executor import Executor
from llamasrv.native.runtime.handles import Closing
from llamasrv.native.runtime.threadpool import cpu_function, new_pool

# Quantizing is slow, so a large tensor repeats this many rows.
MAX_DISTINCT_ROWS = 61
GRAPH_SIZE = 16


def quantized(values: NDArray[np.float32], type_: int) -> NDArray[np.uint8]:
    """Quantize a matrix to one of ggml's types, and return the bytes of each row."""
    rows, width = values.shape
    importance = (ctypes.c_float * width)(*[1] * width) if raw.ggml_quantize_requires_imatrix(type_) else None
    result = np.empty((rows, raw.ggml_row_size(type_, width)), np.uint8)
    source = np.ascontiguousarray(values).ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    raw.ggml_quantize_chunk(type_, source, result.ctypes.data, 0, rows, width, importance)
    return result


def extra_buffer_types() -> tuple[Any, list[int]]:
    """Return ggml's NULL-terminated array of the buffer types that repack weights for the CPU, and its contents."""
    get_array = cpu_function(b"ggml_backend_dev_get_extra_bufts", ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)
    array = get_array(raw.ggml_backend_dev_by_type(raw.GGML_BACKEND_DEVICE_TYPE_CPU))
    return array, list(takewhile(bool, (array[index] for index in count())))


class Graph(Closing):
    """Builds and computes small graphs on a ggml backend of its own. Closing frees all of its tensors."""

    def __init__(self, n_threads: int = 1, executor: Executor | None = None, device: int | None = None) -> None:
        """`device` is the address of a GPU. Without one, it computes on the CPU."""
        self._executor = executor
        self._resources = ExitStack()
        self._random = np.random.default_rng(0)
        self._device = device or raw.ggml_backend_dev_by_type(raw.GGML_BACKEND_DEVICE_TYPE_CPU)
        with executor.adopting() if executor else nullcontext():
            self.backend = raw.ggml_backend_dev_init(self._device, None)
        if not self.backend:
            raise ModelError(f"{raw.ggml_backend_dev_name(self._device).decode()} cannot be started.")
        self._resources.callback(raw.ggml_backend_free, self.backend)
        if not device:
            self._pool = new_pool(1 if executor else n_threads)
            self.set_threads(n_threads)
            set_pool = cpu_function(b"ggml_backend_cpu_set_threadpool", None, ctypes.c_void_p, ctypes.c_void_p)
            set_pool(self.backend, self._pool)

    def set_threads(self, n_threads: int) -> None:
        """Set the CPU's threads, to no more than it was created with."""
        cpu_function(b"ggml_backend_set_n_threads", None, ctypes.c_void_p, ctypes.c_int)(self.backend, n_threads)

    def close(self) -> None:
        self._resources.close()

    def empty(self, type_: int, shape: tuple[int, ...], buffer_type: int | None = None) -> Any:
        """Allocate a tensor. `shape` is in ggml's order, with the length of a row first."""
        context = self._new_context()
        tensor = _new_tensor(context, type_, shape)
        self._allocate(context, buffer_type)
        return tensor

    def tensor(self, data: NDArray[Any], type_: int, shape: tuple[int, ...], buffer_type: int | None = None) -> Any:
        """Copy `data` into a new tensor."""
        tensor = self.empty(type_, shape, buffer_type)
        raw.ggml_backend_tensor_set(tensor, data.tobytes(), 0, raw.ggml_nbytes(tensor))
        return tensor

    def random(self, type_: int, shape: tuple[int, ...], buffer_type: int | None = None) -> Any:
        """Return a tensor of normally distributed values."""
        rows = int(np.prod(shape[1:]))
        distinct = quantized(self._random.standard_normal((min(rows, MAX_DISTINCT_ROWS), shape[0]), np.float32), type_)
        return self.tensor(distinct[np.arange(rows) % len(distinct)], type_, shape, buffer_type)

    def repacking_buffer_type(self, type_: int, shape: tuple[int, int]) -> int | None:
        """Return the buffer type that llama.cpp would repack such a matrix into, if any, such as AMX's."""
        context = self._new_context()
        weights = _new_tensor(context, type_, shape)
        node = raw.ggml_mul_mat(context, weights, _new_tensor(context, raw.GGML_TYPE_F32, (shape[0], 512)))
        for buffer_type in extra_buffer_types()[1]:
            # As llama.cpp does at load: give the weights an empty buffer of this type, and ask about a matmul on them.
            weights.contents.buffer = raw.ggml_backend_buft_alloc_buffer(buffer_type, 0)
            self._resources.callback(raw.ggml_backend_buffer_free, weights.contents.buffer)
            if self.supports(node):
                return buffer_type
        return None

    def supports(self, node: Any) -> bool:
        return raw.ggml_backend_dev_supports_op(self._device, node)

    def node(self, function: Any, *arguments: Any) -> Any:
        """Build a node with one of ggml's operations, such as `raw.ggml_mul_mat`, and allocate its result."""
        context = self._new_context()
        node = function(context, *arguments)
        self._allocate(context, None)
        return node

    def prepare(self, node: Any) -> int:
        """Return a graph of `node`, for `run`."""
        graph: int = raw.ggml_new_graph_custom(self._new_context(), GRAPH_SIZE, False)
        raw.ggml_build_forward_expand(graph, node)
        return graph

    def run(self, graph: int) -> None:
        """Compute a graph from `prepare`."""
        if raw.ggml_backend_graph_compute(self.backend, graph) != raw.GGML_STATUS_SUCCESS:
            raise ModelError("ggml could not compute a small graph.")

    def compute(self, node: Any) -> NDArray[np.float32]:
        """Run `node`, and return a copy of its result, in NumPy's order of dimensions."""
        result = np.full(node.contents.ne[::-1], np.nan, np.float32)
        # Start from NaN, so that an element that the kernel fails to write is noticed.
        raw.ggml_backend_tensor_set(node, result.ctypes.data, 0, result.nbytes)
        self.run(self.prepare(node))
        raw.ggml_backend_tensor_get(node, result.ctypes.data, 0, result.nbytes)
        return result

    def _new_context(self) -> int:
        size = GRAPH_SIZE * raw.ggml_tensor_overhead() + raw.ggml_graph_overhead_custom(GRAPH_SIZE, False)
        context: int = raw.ggml_init(raw.ggml_init_params(mem_size=size, no_alloc=True))
        self._resources.callback(raw.ggml_free, context)
        return context

    def _allocate(self, context: int, buffer_type: int | None) -> None:
        buffer_type = buffer_type or raw.ggml_backend_dev_buffer_type(self._device)
        if not (buffer := raw.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)):
            raise ModelError("There is not enough memory for a tensor outside the model.")
        self._resources.callback(raw.ggml_backend_buffer_free, buffer)


def _new_tensor(context: int, type_: int, shape: tuple[int, ...]) -> Any:
    return raw.ggml_new_tensor(context, type_, len(shape), (ctypes.c_int64 * len(shape))(*shape))
