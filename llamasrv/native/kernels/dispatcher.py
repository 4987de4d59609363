"""Routes the nodes of one context's ggml graphs to the kernels, and counts them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any, NamedTuple

from llamasrv.errors import ModelError
from llamasrv.native import raw
from llamasrv.native.kernels.build import KernelLibrary
from llamasrv.native.runtime.handles import Handle

OP_NAMES = {
    raw.GGML_OP_MUL_MAT: "matmul",
    raw.GGML_OP_MUL_MAT_ID: "expert matmul",
    raw.GGML_OP_FLASH_ATTN_EXT: "attention",
    raw.GGML_OP_GATED_DELTA_NET: "delta net",
}


class NodeKind(NamedTuple):
    """A ggml operation on one type, such as a Q4_K matmul. Kernels are enabled and counted by kind."""

    op: int
    type: int
    """The ggml type of the weights, or else of the cached keys or state."""

    def __str__(self) -> str:
        return f"{raw.ggml_type_name(self.type).decode()} {OP_NAMES[self.op]}"


class NodeCount(NamedTuple):
    """How many nodes the kernels computed, and how many they left to ggml."""

    taken: int
    declined: int


class Dispatcher:
    """Rewrites nodes of the given kinds so that the kernels compute them, and owns the kernels' working memory.

    It serves one graph at a time, and must outlive the graphs whose nodes it has rewritten.
    """

    def __init__(self, library: KernelLibrary, kinds: Iterable[NodeKind], n_threads: int) -> None:
        accelerator = raw.ggml_backend_dev_by_type(raw.GGML_BACKEND_DEVICE_TYPE_ACCEL)
        supports_op: Any = raw.ggml_backend_dev_supports_op
        address = library.new(n_threads, accelerator, ctypes.cast(supports_op, ctypes.c_void_p))
        if not address:
            raise ModelError(f"There is not enough memory for the kernels of {n_threads} threads.")
        self.library = library
        self.handle = Handle(address, library.free)
        for kind in kinds:
            library.enable(self.handle, *kind)

    def install(self, params: Any) -> None:
        """Make this the `cb_eval` of a context's parameters."""
        params.cb_eval = ctypes.cast(self.library.dispatch, ctypes.c_void_p)
        params.cb_eval_user_data = self.handle._as_parameter_

    def try_take(self, node: Any) -> bool:
        """Rewrite one node, given by pointer, if a kernel can compute it. Return whether it was rewritten."""
        op = node.contents.op
        self.library.dispatch(node, True, self.handle)
        return bool(node.contents.op != op)

    def counts(self) -> dict[NodeKind, NodeCount]:
        """Return how many nodes of each kind were taken and declined, in all forward passes so far."""
        counts = {}
        for op in OP_NAMES:
            for type_ in range(raw.GGML_TYPE_COUNT):
                taken = self.library.count(self.handle, op, type_, True)
                declined = self.library.count(self.handle, op, type_, False)
                if taken or declined:
                    counts[NodeKind(op, type_)] = NodeCount(taken, declined)
        return counts
