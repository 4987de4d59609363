"""Reads and writes a range of a sequence's attention cells, which llama.cpp can do only for a whole sequence.

So each range passes through a spare sequence, which shares its cells and copies nothing.
"""

from __future__ import annotations

import ctypes

import numpy as np
from numpy.typing import NDArray

from llamasrv.errors import DecodeError
from llamasrv.native import raw
from llamasrv.native.context import Context
from llamasrv.native.runtime import logs

# llama.cpp aborts if part of a sequence is copied in the memory of these architectures.
UNSUPPORTED_ARCHITECTURES = frozenset({"deepseek4", "deepseek41", "glm5-next", "qwen4exp"})
# A state begins with a magic number and a sequence's id.
_HEADER_BYTES = 8
_BYTES = ctypes.POINTER(ctypes.c_uint8)
_WHOLE, _PARTIAL = 0, raw.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class StateBlocks:
    """A block has no recurrent state and no sliding window. Those are in checkpoints."""

    def __init__(self, context: Context) -> None:
        """`context` must have one sequence more than its `n_seq` shows."""
        self._context = context
        self._spare = context.n_seq
        self._has_partial = context.model.is_recurrent or context.model.n_swa > 0
        self._empty_partial = self._get(_PARTIAL)

    def read(self, seq: int, start: int, end: int) -> NDArray[np.uint8]:
        """Return the cells of a sequence from position `start` to `end`."""
        context = self._context
        with context._lock:
            raw.llama_memory_seq_cp(context._memory, seq, self._spare, start, end)
            try:
                return self._attention_only() if self._has_partial else self._get(_WHOLE)
            finally:
                raw.llama_memory_seq_rm(context._memory, self._spare, -1, -1)

    def append(self, seq: int, block: bytes, start: int) -> bool:
        """Add a block's cells from position `start` on to a sequence, and return whether llama.cpp took them.

        The sequence loses its recurrent state, so a checkpoint must follow. llama.cpp trusts these bytes.
        """
        context = self._context
        with context._lock:
            if is_loaded := self._set(np.frombuffer(block, np.uint8), _WHOLE):
                raw.llama_memory_seq_cp(context._memory, self._spare, seq, start, -1)
            raw.llama_memory_seq_rm(context._memory, self._spare, -1, -1)
            return is_loaded

    def _attention_only(self) -> NDArray[np.uint8]:
        # Loading an empty state drops a recurrent one, which would be slow to read. A window's cells stay.
        self._set(self._empty_partial, _PARTIAL)
        whole, partial, empty = (
            self._get(_WHOLE),
            self._get(_PARTIAL)[_HEADER_BYTES:],
            self._empty_partial[_HEADER_BYTES:],
        )
        end = whole.size - partial.size
        if not np.array_equal(whole[end:], partial):
            raise DecodeError("This model's saved state does not end with the part that cannot be rolled back.")
        whole[end : end + empty.size] = empty
        return whole[: end + empty.size]

    def _get(self, flags: int) -> NDArray[np.uint8]:
        handle = self._context._handle
        data = np.empty(raw.llama_state_seq_get_size_ext(handle, self._spare, flags), np.uint8)
        if not raw.llama_state_seq_get_data_ext(handle, data.ctypes.data_as(_BYTES), data.size, self._spare, flags):
            raise DecodeError("llama.cpp could not save a sequence's state.")
        return data

    def _set(self, data: NDArray[np.uint8], flags: int) -> bool:
        with logs.captured_errors():
            pointer = data.ctypes.data_as(_BYTES)
            return bool(raw.llama_state_seq_set_data_ext(self._context._handle, pointer, data.size, self._spare, flags))
