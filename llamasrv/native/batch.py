"""The tokens of one forward pass."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from llamasrv.errors import RequestError
from llamasrv.native import raw
from llamasrv.native._options import INT32_MAX

if TYPE_CHECKING:
    from llamasrv.native.context import Context


def _pointer(values: array[int], kind: Any = ctypes.c_int32) -> Any:
    return ctypes.cast(values.buffer_info()[0], ctypes.POINTER(kind))


class Batch:
    """Runs of tokens from any of a context's sequences. Fill it, decode it, clear it and fill it again."""

    def __init__(self, context: Context) -> None:
        # The context's limits are copied, because a context keeps a batch and a cycle would delay freeing it.
        self._vocab = context.model.vocab
        self._limits = context._limits
        size = context.n_batch
        # Not NumPy: a forward pass leaves the processor's caches cold, and then each of its calls takes 20 µs.
        self._tokens, self._positions, self._sequences, self._ones = (array("i", [1]) * size for _ in range(4))
        self._wanted = array("b", bytes(size))
        first = self._sequences.buffer_info()[0]
        self._sequence_pointers = (ctypes.c_void_p * size)(*range(first, first + 4 * size, 4))
        # llama_batch is deprecated, but its successor has no bulk setter and costs three foreign calls a token.
        self._struct = raw.llama_batch(
            token=_pointer(self._tokens),
            pos=_pointer(self._positions),
            n_seq_id=_pointer(self._ones),
            seq_id=ctypes.cast(self._sequence_pointers, ctypes.POINTER(ctypes.POINTER(ctypes.c_int32))),
            logits=_pointer(self._wanted, ctypes.c_int8),
        )
        self._size = 0
        self._outputs: list[int] = []

    def __len__(self) -> int:
        return self._size

    def clear(self) -> None:
        self._size = 0
        self._outputs = []

    def add(self, tokens: Iterable[int], *, seq: int, position: int, outputs: int = 1) -> range:
        """Append `tokens` to sequence `seq`, which so far holds `position` tokens.

        The last `outputs` of them get logits. Returns their indices, for `Context.logits`.
        """
        return self._add(self._vocab.check(tokens), seq, position, outputs)

    def _add(self, tokens: Sequence[int], seq: int, position: int, outputs: int) -> range:
        """For tokens that are known to be in the vocabulary."""
        n_batch, n_outputs, n_seq = self._limits
        count, index = len(tokens), self._size
        end = index + count
        if not 0 <= seq < n_seq:
            raise RequestError(f"Sequence {seq} is out of range: this context has n_seq={n_seq}.", "seq")
        if not 0 <= position <= INT32_MAX - count:
            raise RequestError(f"Position {position} is out of range.", "position")
        if end > n_batch:
            raise RequestError(f"{end} tokens do not fit one batch: this context has n_batch={n_batch}.", "tokens")
        if not 0 <= outputs <= count or outputs > n_outputs - len(self._outputs):
            limit = f"the run has {count} tokens and a batch at most n_outputs={n_outputs}"
            raise RequestError(f"Cannot give {outputs} more outputs: {limit}.", "outputs")
        for token in tokens:
            self._tokens[index] = token
            self._positions[index] = position
            self._sequences[index] = seq
            self._wanted[index] = index >= end - outputs
            index += 1
            position += 1
        self._size = end
        indices = range(end - outputs, end)
        self._outputs = [*self._outputs, *indices]
        return indices

    def __reduce__(self) -> Any:
        raise TypeError("A Batch points into its own memory, so it cannot be copied or pickled.")
