"""A context that times each node of its graphs, through llama.cpp's `cb_eval`."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from time import perf_counter
from typing import Any, NamedTuple, Unpack

from llamasrv.native import raw
from llamasrv.native._library import FILE_NAME
from llamasrv.native.batch import Batch
from llamasrv.native.context import Context, ContextOptions
from llamasrv.native.model import Model

# These only describe another tensor's memory, and compute nothing.
VIEWS = {raw.GGML_OP_NONE, raw.GGML_OP_VIEW, raw.GGML_OP_RESHAPE, raw.GGML_OP_PERMUTE, raw.GGML_OP_TRANSPOSE}
PRODUCTS = {raw.GGML_OP_MUL_MAT, raw.GGML_OP_MUL_MAT_ID}
FLAG_COMPUTE = 16  # GGML_TENSOR_FLAG_COMPUTE, whose enum llama.h does not use.


class Node(NamedTuple):
    """One operation. For a matrix product, an m × k matrix meets n vectors of length k."""

    op: str
    tensor: str
    operand: str
    """The name of its first input, which for a product is the weights."""
    buffer: str
    """Where that input lies, such as CPU_REPACK or CUDA0. ggml picks the kernel by it."""
    is_on_cpu: bool
    has_own_kernel: bool
    m: int
    n: int
    k: int | None
    type: str


@cache
def _buffer_function(name: str, result: Any) -> Any:
    path = raw.library.load()
    library = ctypes.CDLL(str(path.with_name(FILE_NAME.format("ggml-base")) if sys.platform == "win32" else path))
    return ctypes.PYFUNCTYPE(result, ctypes.c_void_p)((f"ggml_backend_buffer_{name}", library))


def _describe(tensor: Any, has_own_kernel: bool) -> Node:
    first = tensor.src[0].contents if tensor.src[0] else tensor
    typed, (m, *rest), k = first, tensor.ne, None
    n = rest[0] * rest[1] * rest[2]
    if tensor.op in PRODUCTS:
        k = first.ne[0]
    elif tensor.op == raw.GGML_OP_FLASH_ATTN_EXT:
        # Each head's queries meet the cached keys, as they would in a product.
        typed = tensor.src[1].contents
        m, k = typed.ne[1], typed.ne[0]
    elif tensor.op == raw.GGML_OP_SET_ROWS:
        # Its result is the whole cache, of which it writes only these rows.
        typed, m, n = tensor, first.ne[0], first.ne[1] * first.ne[2] * first.ne[3]
    return Node(
        raw.ggml_op_desc(tensor).decode(),
        tensor.name.decode(errors="replace"),
        first.name.decode(errors="replace"),
        _buffer_function("name", ctypes.c_char_p)(first.buffer).decode() if first.buffer else "",
        not tensor.buffer or _buffer_function("is_host", ctypes.c_bool)(tensor.buffer),
        has_own_kernel,
        m,
        n,
        k,
        raw.ggml_type_name(typed.type).decode(),
    )


class ObservedContext(Context):
    """Computes one node at a time, so nothing is fused and the threads meet after each: it is slower than a plain one.

    After `decode`, `seconds` has the time of each node. With `describing` set, `nodes` says what each was.
    """

    def __init__(self, model: Model, **options: Unpack[ContextOptions]) -> None:
        self.describing = False
        self.nodes: list[Node] = []
        self.seconds: list[float] = []
        self._asked = 0.0
        self._as_built: Any = None
        self._callback = raw.ggml_backend_sched_eval_callback(self._observe)
        super().__init__(model, **options)

    def decode(self, batch: Batch) -> None:
        self.nodes, self.seconds = [], []
        super().decode(batch)

    def _adjust(self, params: Any) -> None:
        params.cb_eval = ctypes.cast(self._callback, ctypes.c_void_p)

    def _observe(self, tensor: Any, is_asking: bool, _: object) -> bool:
        """llama.cpp asks before each node, and reports after those wanted. False to a report would cut the graph."""
        if not is_asking:
            self.seconds.append(perf_counter() - self._asked)
            # A graph is used again, and must then still say what each node is.
            tensor[0] = self._as_built
            return True
        node = self._as_built = type(tensor.contents).from_buffer_copy(tensor.contents)
        # A graph may hold branches of which only one is computed.
        if node.op in VIEWS or not node.flags & FLAG_COMPUTE:
            return False
        if self._take_over:
            self._take_over(tensor, is_asking, None)
        if self.describing:
            self.nodes.append(_describe(node, has_own_kernel=tensor.contents.op != node.op))
        self._asked = perf_counter()
        return True
