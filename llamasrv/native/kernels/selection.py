"""Decides which of a model's nodes the kernels compute."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from llamasrv.native import raw
from llamasrv.native.kernels import build, self_check, timing
from llamasrv.native.kernels.executor import Executor, NodeKind
from llamasrv.native.kernels.graph import extra_buffer_types

MATMUL_OPS = raw.GGML_OP_MUL_MAT, raw.GGML_OP_MUL_MAT_ID
CACHE_TYPES = raw.GGML_TYPE_F16, raw.GGML_TYPE_Q8_0, raw.GGML_TYPE_Q4_0
# A tie goes to our kernels, which need no repacked copy and give the same result in a batch of any size.
MIN_SPEEDUP = 0.9


def matmul_types(weight_types: Iterable[int]) -> list[int]:
    """Return those of the types for which our matmul exists, agrees with ggml's, and is not slower here."""
    if not (library := build.default_library()):
        return []
    return [
        type_
        for type_ in library.load_types(weight_types)
        if all(self_check.agrees_with_ggml(library, NodeKind(op, type_)) for op in MATMUL_OPS)
        and timing.speedup(library, type_) >= MIN_SPEEDUP
    ]


def covers_most(bytes_by_type: Mapping[int, int]) -> bool:
    """Return whether our matmul is chosen for more than half of a model's weights, by size."""
    covered_bytes = sum(bytes_by_type[type_] for type_ in matmul_types(bytes_by_type))
    return 2 * covered_bytes > sum(bytes_by_type.values())


def new_executor(weight_types: Iterable[int], *, is_repacked: bool = False) -> Executor | None:
    """Return an executor for a context of a model with these weights, or None if the kernels cannot run here."""
    if not (library := build.default_library()) or (is_repacked and not _can_slice_repacked_weights()):
        return None
    kinds = [NodeKind(op, type_) for type_ in matmul_types(weight_types) for op in MATMUL_OPS]
    attention = [NodeKind(raw.GGML_OP_FLASH_ATTN_EXT, type_) for type_ in CACHE_TYPES]
    # Keys and values may differ in type, so one failure rules out both.
    if all(self_check.agrees_with_ggml(library, kind) for kind in attention):
        kinds += attention
    others = [NodeKind(op, raw.GGML_TYPE_F32) for op in (raw.GGML_OP_GATED_DELTA_NET, raw.GGML_OP_RMS_NORM)]
    return Executor(library, kinds + [kind for kind in others if self_check.agrees_with_ggml(library, kind)])


def _can_slice_repacked_weights() -> bool:
    """Return whether repacked rows keep their size, so that a matrix can be cut into tasks. AMX's do not."""
    return all(raw.ggml_backend_buft_name(kind) == b"CPU_REPACK" for kind in extra_buffer_types()[1])
