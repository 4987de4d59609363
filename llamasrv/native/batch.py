"""The tokens of one forward pass."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from llamasrv.errors import RequestError
from llamasrv.native import raw
from llamasrv.native._options import INT32_MAX

if TYPE_CHECKING:
    from llamasrv.native.context import Context


def _pointer(array: NDArray[Any], kind: Any) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(kind))


class Batch:
    """Runs of tokens from any of a context's sequences. Fill it, decode it, clear it and fill it again."""

    def __init__(self, context: Context) -> None:
        # The context's limits are copied, because a context keeps a batch and a cycle would delay freeing it.
        self._vocab = context.model.vocab
        self._limits = context._limits
        size = context.n_batch
        self._tokens, self._positions, self._sequences = np.zeros((3, size), np.int32)
        self._wanted = np.zeros(size, np.int8)
        self._ramp = np.arange(size, dtype=np.int32)
        self._ones = np.ones(size, np.int32)
        self._sequence_pointers = np.arange(size, dtype=np.uintp) * 4 + self._sequences.ctypes.data
        # llama_batch is deprecated, but its successor has no bulk setter and costs three foreign calls a token.
        self._struct = raw.llama_batch(
            token=_pointer(self._tokens, ctypes.c_int32),
            pos=_pointer(self._positions, ctypes.c_int32),
            n_seq_id=_pointer(self._ones, ctypes.c_int32),
            seq_id=_pointer(self._sequence_pointers, ctypes.POINTER(ctypes.c_int32)),
            logits=_pointer(self._wanted, ctypes.c_int8),
        )
        self._outputs: list[int] = []

    def __len__(self) -> int:
        return int(self._struct.n_tokens)

    def clear(self) -> None:
        self._struct.n_tokens = 0
        self._outputs = []

    def add(self, tokens: Iterable[int], *, seq: int, position: int, outputs: int = 1) -> range:
        """Append `tokens` to sequence `seq`, which so far holds `position` tokens.

        The last `outputs` of them get logits. Returns their indices, for `Context.logits`.
        """
        tokens = self._vocab.check(tokens)
        n_batch, n_outputs, n_seq = self._limits
        count, start = len(tokens), self._struct.n_tokens
        end = start + count
        if not 0 <= seq < n_seq:
            raise RequestError(f"Sequence {seq} is out of range: this context has n_seq={n_seq}.", "seq")
        if not 0 <= position <= INT32_MAX - count:
            raise RequestError(f"Position {position} is out of range.", "position")
        if end > n_batch:
            raise RequestError(f"{end} tokens do not fit one batch: this context has n_batch={n_batch}.", "tokens")
        if not 0 <= outputs <= min(count, n_outputs - len(self._outputs)):
            limit = f"the run has {count} tokens and a batch at most n_outputs={n_outputs}"
            raise RequestError(f"Cannot give {outputs} more outputs: {limit}.", "outputs")
        self._tokens[start:end] = tokens
        self._positions[start:end] = self._ramp[:count] + position if count != 1 else position
        self._sequences[start:end] = seq
        self._wanted[start:end] = 0
        self._wanted[end - outputs : end] = 1
        self._struct.n_tokens = end
        indices = range(end - outputs, end)
        self._outputs = [*self._outputs, *indices]
        return indices

    def __reduce__(self) -> Any:
        raise TypeError("A Batch points into its own memory, so it cannot be copied or pickled.")
