"""A context's memory as the engine uses it: what kind it is, and the operations on its sequences."""

from __future__ import annotations

from enum import Enum, auto
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from llamasrv.native import raw
from llamasrv.native.context import Context
from llamasrv.native.weights import Weights


class MemoryKind(Enum):
    """What a model keeps of a sequence, which decides how far it can roll back and how its state grows."""

    FULL_ATTENTION = auto()
    SLIDING_WINDOW = auto()
    RECURRENT = auto()
    """Also hybrid models, in which only some layers are recurrent."""

    @classmethod
    def of(cls, model: Weights) -> MemoryKind:
        """Return the kind of a model's memory."""
        if model.is_recurrent:
            return cls.RECURRENT
        return cls.SLIDING_WINDOW if model.n_swa > 0 else cls.FULL_ATTENTION

    @cached_property
    def can_roll_back_anywhere(self) -> bool:
        """Whether a sequence can be cut to any length. The other kinds need a checkpoint at that length."""
        return self is MemoryKind.FULL_ATTENTION

    @cached_property
    def can_roll_back_a_batch(self) -> bool:
        """Whether tokens of the last forward pass, such as rejected draft tokens, can always be removed."""
        return self is not MemoryKind.RECURRENT


class SequenceMemory:
    """The sequences of a context, with the state operations that are not public. Lengths are in positions."""

    def __init__(self, context: Context) -> None:
        self.kind = MemoryKind.of(context.model)
        self.model = context.model
        self.n_ctx = context.n_ctx
        self.n_seq = context.n_seq
        self.max_rollback = raw.llama_n_rs_seq(context._handle) if self.kind is MemoryKind.RECURRENT else 0
        """How many tokens `roll_back` can remove from recurrent memory."""
        self._context = context
        self._rolled_back: set[int] = set()
        """The sequences whose state may still be one of its snapshots."""

    def can_truncate(self, seq: int, length: int) -> bool:
        return self._context.can_truncate(seq, length)

    def truncate(self, seq: int, length: int) -> int:
        return self._context.truncate(seq, length)

    def roll_back(self, seq: int, length: int) -> bool:
        """Remove the end of the sequence's last chunk from recurrent memory, and return whether that was possible.

        The chunk must have had at most `max_rollback + 1` tokens, of which the first stays. llama.cpp loses a
        sequence's snapshots if a later micro-batch of two or more others moves its state, and does not notice that.
        """
        _alive = self._context._checked(seq)
        self._rolled_back.add(seq)
        return bool(self.max_rollback) and raw.llama_memory_seq_rm(self._context._memory, seq, length, -1)

    def copy(self, source: int, target: int) -> None:
        if self.max_rollback and source in self._rolled_back:
            # A copy would get the state from before the rollback. Saving reads the right one, and loading keeps it.
            self.write_state(source, self.read_state(source, partial=True), rewind_to=self._context.length(source))
            self._rolled_back.remove(source)
        self._context.copy(source, target)

    def identity(self) -> str:
        """Return a digest of the build, the weights and the options that saved states depend on."""
        return self._context._identity()

    def clear(self) -> None:
        """Empty every sequence, and make llama.cpp fill the cache from its first cell again."""
        self._context.clear()

    def state_size(self, seq: int, *, partial: bool = False) -> int:
        """Return the number of bytes that `read_state` would give."""
        return self._context._state_size(seq, partial=partial)

    def read_state(self, seq: int, *, partial: bool = False, size: int = 0) -> NDArray[np.uint8]:
        """Copy a sequence out; with `partial`, only its recurrent state or its sliding window.

        Give its `state_size` as `size` if that is known, since finding it scans every cell of the KV cache.
        """
        return self._context._read_state(seq, partial=partial, size=size)

    def write_state(self, seq: int, data: NDArray[np.uint8], *, rewind_to: int | None = None) -> bool:
        """Load what `read_state` gave, or else leave the sequence empty. A partial state needs `rewind_to`."""
        return self._context._write_state(seq, data, rewind_to=rewind_to)
