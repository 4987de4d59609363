"""A context that times each node of its graphs, through llama.cpp's `cb_eval`."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from time import perf_counter
from typing import Any, NamedTuple, Unpack

from llamasrv.native import raw
from llamasrv.native.batch import Batch
from llamasrv.native.context import Context, ContextOptions
from llamasrv.native.model import Model
from llamasrv.native.runtime.library import FILE_NAME

# These only describe another tensor's memory, and compute nothing.
VIEW_OPS = {raw.GGML_OP_NONE, raw.GGML_OP_VIEW, raw.GGML_OP_RESHAPE, raw.GGML_OP_PERMUTE, raw.GGML_OP_TRANSPOSE}
MATMUL_OPS = {raw.GGML_OP_MUL_MAT, raw.GGML_OP_MUL_MAT_ID}
FLAG_COMPUTE = 16  # GGML_TENSOR_FLAG_COMPUTE, whose enum llama.h does not use.


class Node(NamedTuple):
    """Describes one node of a graph. A matmul multiplies an m × k matrix by n vectors of length k."""

    op: str
    tensor: str
    operand: str
    """The name of its first input, which for a matmul is the weights."""
    buffer: str
    """The buffer that holds that input, such as CPU_REPACK or CUDA0. ggml picks the kernel by it."""
    is_on_cpu: bool
    has_own_kernel: bool
    m: int
    n: int
    k: int | None
    type: str


@cache
def _buffer_function(name: str, result: Any) -> Any:
    """Return ggml's function `ggml_backend_buffer_{name}`, which `raw` does not declare."""
    path = raw.library.load()
    library = ctypes.CDLL(str(path.with_name(FILE_NAME.format("ggml-base")) if sys.platform == "win32" else path))
    return ctypes.PYFUNCTYPE(result, ctypes.c_void_p)((f"ggml_backend_buffer_{name}", library))


def _describe(tensor: Any, has_own_kernel: bool) -> Node:
    first = tensor.src[0].contents if tensor.src[0] else tensor
    type_source = first  # The tensor whose type is reported.
    m = tensor.ne[0]
    n = tensor.ne[1] * tensor.ne[2] * tensor.ne[3]
    k = None
    if tensor.op in MATMUL_OPS:
        k = first.ne[0]
    elif tensor.op == raw.GGML_OP_FLASH_ATTN_EXT:
        # Reported as the matmul of the cached keys with the queries.
        type_source = keys = tensor.src[1].contents
        m, k = keys.ne[1], keys.ne[0]
    elif tensor.op == raw.GGML_OP_SET_ROWS:
        # Its result is the whole cache, of which it writes only these rows.
        type_source = tensor
        m, n = first.ne[0], first.ne[1] * first.ne[2] * first.ne[3]
    is_on_cpu = not tensor.buffer or _buffer_function("is_host", ctypes.c_bool)(tensor.buffer)
    return Node(
        op=raw.ggml_op_desc(tensor).decode(),
        tensor=tensor.name.decode(errors="replace"),
        operand=first.name.decode(errors="replace"),
        buffer=_buffer_function("name", ctypes.c_char_p)(first.buffer).decode() if first.buffer else "",
        is_on_cpu=is_on_cpu,
        has_own_kernel=has_own_kernel and is_on_cpu,
        m=m,
        n=n,
        k=k,
        type=raw.ggml_type_name(type_source.type).decode(),
    )


class ObservedContext(Context):
    """A context that times each node of a forward pass.

    After `decode`, `seconds` has the time of each node. With `describing` set, `nodes` says what each was.
    It is slower than a plain context: it computes one node at a time, so nothing is fused and the threads synchronize
    after each.
    """

    def __init__(self, model: Model, **options: Unpack[ContextOptions]) -> None:
        self.describing = False
        self.nodes: list[Node] = []
        self.seconds: list[float] = []
        self._node_start = 0.0
        self._callback = raw.ggml_backend_sched_eval_callback(self._observe)
        super().__init__(model, **options)

    def decode(self, batch: Batch) -> None:
        self.nodes, self.seconds = [], []
        super().decode(batch)

    def _adjust(self, params: Any) -> None:
        params.cb_eval = ctypes.cast(self._callback, ctypes.c_void_p)

    def _observe(self, tensor: Any, ask: bool, _: object) -> bool:
        """Time one node. This is llama.cpp's `cb_eval`.

        It is called with `ask` before each node. If it returns True, it is called again without `ask` once that node
        is computed, and must then return True, or the rest of the graph would be skipped.
        """
        if not ask:
            self.seconds.append(perf_counter() - self._node_start)
            return True
        node = tensor.contents
        # A graph may hold branches of which only one is computed.
        if node.op in VIEW_OPS or not node.flags & FLAG_COMPUTE:
            return False
        if self.describing:
            self.nodes.append(_describe(node, has_own_kernel=bool(self.executor and self.executor.takes(tensor))))
        self._node_start = perf_counter()
        return True
