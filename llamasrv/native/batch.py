"""The tokens of one forward pass, and llama.cpp's own batch that they are copied into."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import NamedTuple, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from llamasrv._options import INT32_MAX
from llamasrv.errors import RequestError
from llamasrv.native import raw
from llamasrv.native.runtime.handles import Handle
from llamasrv.native.weights import Weights

# llama_batch_ext_set_pos reads this many positions for an embedding of a model with M-RoPE.
MAX_POSITIONS = 4


class Limits(NamedTuple):
    """The sizes that a context accepts in one batch."""

    n_batch: int
    n_outputs: int
    n_seq: int


class _Context(Protocol):
    """The part of `Context` that a batch reads."""

    model: Weights
    _limits: Limits


class Batch:
    """Tokens from any of a context's sequences. Fill it, decode it, clear it and fill it again."""

    def __init__(self, context: _Context) -> None:
        # The context's limits are copied, because a context keeps a batch and a cycle would delay freeing it.
        self._vocab = context.model.vocab
        self._limits = context._limits
        self.clear()

    def __len__(self) -> int:
        return self._size

    def clear(self) -> None:
        """Remove all tokens."""
        self._chunks: list[tuple[list[int], int, int]] = []
        """The tokens, sequence and first position of each call of `add`."""
        self._outputs: list[int] = []
        self._size = 0

    def add(self, tokens: Iterable[int], *, seq: int, position: int, outputs: int = 1) -> range:
        """Append `tokens` to sequence `seq`, which so far holds `position` tokens.

        The last `outputs` of them get logits. Returns their indices, for `Context.logits`.
        """
        tokens = self._vocab.check(tokens)
        n_batch, n_outputs, n_seq = self._limits
        count = len(tokens)
        end = self._size + count
        if not 0 <= seq < n_seq:
            raise RequestError(f"Sequence {seq} is out of range: this context has n_seq={n_seq}.", "seq")
        if not 0 <= position <= INT32_MAX - count:
            raise RequestError(f"Position {position} is out of range.", "position")
        if end > n_batch:
            raise RequestError(f"{end} tokens do not fit one batch: this context has n_batch={n_batch}.", "tokens")
        if not 0 <= outputs <= count or outputs > n_outputs - len(self._outputs):
            limit = f"the run has {count} tokens and a batch at most n_outputs={n_outputs}"
            raise RequestError(f"Cannot give {outputs} more outputs: {limit}.", "outputs")
        indices = range(end - outputs, end)
        self._chunks.append((tokens, seq, position))
        self._outputs += indices
        self._size = end
        return indices

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Batch belongs to one context, so it cannot be copied or pickled.")


class NativeBatch:
    """A context's `llama_batch_ext`. It is filled under the context's lock, so no thread can change it meanwhile."""

    def __init__(self, context: Handle) -> None:
        self._handle = Handle(raw.llama_batch_ext_init(context), raw.llama_batch_ext_free)
        self._as_parameter_ = self._handle._as_parameter_
        self._position = (ctypes.c_int32 * MAX_POSITIONS)()
        self.size = 0

    def set_tokens(self, batch: Batch) -> None:
        """Replace the contents with the tokens of `batch`."""
        pointer, position = self._as_parameter_, self._position
        add_token, set_position = raw.llama_batch_ext_add_token, raw.llama_batch_ext_set_pos
        raw.llama_batch_ext_clear(pointer)
        for tokens, seq, first in batch._chunks:
            for offset, token in enumerate(tokens):
                position[0] = first + offset
                set_position(pointer, add_token(pointer, seq, token), position)
        for index in batch._outputs:
            raw.llama_batch_ext_set_output_logits(pointer, index, True)
        self.size = batch._size

    def set_embeddings(self, seq: int, rows: NDArray[np.float32], positions: NDArray[np.int32]) -> None:
        """Replace the contents with input embeddings. `positions` has a column for each of the `rows`."""
        pointer = self._as_parameter_
        raw.llama_batch_ext_clear(pointer)
        for row, row_positions in zip(np.ascontiguousarray(rows), positions.T.tolist(), strict=True):
            embedding = raw.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, row.size)
            if (index := raw.llama_batch_ext_add_embd(pointer, seq, embedding)) < 0:
                raise RequestError(f"llama.cpp refused an input embedding of {row.size} values.", "batch")
            self._position[: len(row_positions)] = row_positions
            raw.llama_batch_ext_set_pos(pointer, index, self._position)
        self.size = len(rows)
