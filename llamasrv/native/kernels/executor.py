"""Takes over the graphs that one context computes on the CPU, and counts what the kernels do with them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
    raw.GGML_OP_RMS_NORM: "row operation",  # It stands for all of `src/row_ops.h`.
}


class NodeKind(NamedTuple):
    """A ggml operation on one type, such as a Q4_K matmul. Kernels are enabled and counted by kind."""

    op: int
    type: int
    """The ggml type of the weights, or else of the cached keys or the inputs."""

    def __str__(self) -> str:
        return f"{raw.ggml_type_name(self.type).decode()} {OP_NAMES[self.op]}"


class NodeCount(NamedTuple):
    """How many nodes the kernels computed, and how many they left to ggml."""

    taken: int
    declined: int


class Executor:
    """Computes graphs on llamasrv's threads: nodes of the given kinds with our kernels, and the rest with ggml's.

    It serves one graph at a time, and must outlive the backends that it has adopted.
    """

    def __init__(self, library: KernelLibrary, kinds: Iterable[NodeKind]) -> None:
        if not (address := library.new()):
            raise ModelError("There is not enough memory for the kernels.")
        self.library = library
        self.handle = Handle(address, library.free)
        for kind in kinds:
            library.enable(self.handle, *kind)

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """Take over each CPU backend that this thread makes meanwhile, as creating a context does."""
        self.library.adopt(self.handle)
        try:
            yield
        finally:
            self.library.adopt(None)

    def takes(self, node: Any) -> bool:
        """Return whether a kernel of ours would compute a node, given by pointer."""
        return bool(self.library.takes(self.handle, node))

    @property
    def waits(self) -> int:
        """How often its threads have waited for each other, in all forward passes so far."""
        return int(self.library.waits(self.handle))

    @property
    def n_threads(self) -> int:
        """How many threads it found free cores for, at the end of the last forward pass."""
        return int(self.library.threads(self.handle))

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
