"""One sequence of a context, for writing a token loop of one's own."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from llamasrv.errors import ClosedError, ContextOverflowError, RequestError
from llamasrv.native.batch import Batch
from llamasrv.native.runtime import state_file
from llamasrv.native.runtime.handles import Closing, process
from llamasrv.native.weights import Weights

Floats = NDArray[np.float32]


class _Context(Protocol):
    """The part of `Context` that a slot drives."""

    model: Weights
    n_ctx: int
    n_batch: int
    _lock: threading.RLock
    _slots: weakref.WeakValueDictionary[int, Slot]
    _slot_batch: Batch

    def _identity(self) -> str: ...
    def slot(self) -> Slot: ...
    def decode(self, batch: Batch) -> None: ...
    def logits(self, *, copy: bool) -> Floats: ...
    def truncate(self, seq: int, length: int) -> int: ...
    def copy(self, source: int, target: int) -> None: ...
    def _read_state(self, seq: int, *, partial: bool = False) -> NDArray[np.uint8]: ...
    def _write_state(self, seq: int, data: NDArray[np.uint8], *, rewind_to: int | None = None) -> bool: ...


def _free_sequence(context: _Context, seq: int, creator_process: int) -> None:
    """Empty a sequence that its slot has given up, unless another slot has taken it since."""
    if creator_process != process():
        return
    # The id is free from the moment that its slot is collected, which is before this has the lock.
    with context._lock, suppress(ClosedError):
        if seq not in context._slots:
            context.truncate(seq, 0)


class Slot(Closing):
    """One sequence, from `Context.slot()`. It keeps its tokens, so it can recompute what the cache cannot restore."""

    def __init__(self, context: _Context, seq: int) -> None:
        self.seq = seq
        self._context = context
        self._tokens: list[int] = []
        self._release = weakref.finalize(self, _free_sequence, context, seq, process())
        self._release.atexit = False

    @property
    def tokens(self) -> list[int]:
        return list(self._tokens)

    def __len__(self) -> int:
        return len(self._tokens)

    def eval(self, tokens: Iterable[int], *, copy: bool = True) -> Floats:
        """Append any number of tokens, and return the logits of the next. See `Context.logits` for `copy`."""
        context = self._checked_context()
        tokens = context.model.vocab.check(tokens)
        if not tokens:
            raise RequestError("eval needs at least one token.", "tokens")
        with context._lock:
            self._append(tokens)
            return context.logits(copy=copy)

    def truncate(self, length: int) -> None:
        """Roll back to the first `length` tokens."""
        context = self._checked_context()
        with context._lock:
            kept = context.truncate(self.seq, length)
            lost = self._tokens[kept:length]
            del self._tokens[kept:]
            self._append(lost)

    def fork(self) -> Slot:
        """Return another slot with the same tokens, which are not computed again, and share their cells."""
        context = self._checked_context()
        with context._lock:
            forked = context.slot()
            context.copy(self.seq, forked.seq)
            forked._tokens = self.tokens
            # llama.cpp never reuses a cell of a sliding window that two sequences share, so each gets its own.
            if context.model.n_swa and self._tokens:
                window = context._read_state(self.seq, partial=True)
                if not context._write_state(forked.seq, window, rewind_to=len(self)):
                    forked._tokens = []
                    forked._append(self.tokens)
            return forked

    def save(self) -> bytes:
        """Return the tokens and their KV cache as bytes, for `restore`."""
        context = self._checked_context()
        with context._lock:
            return state_file.pack(self._tokens, context._identity(), context._read_state(self.seq))

    def restore(self, saved: bytes) -> None:
        """Load what `save` returned. State from another build, file or setting is recomputed from its tokens."""
        context = self._checked_context()
        tokens, cache = state_file.unpack(saved, context._identity())
        tokens = context.model.vocab.check(tokens)
        self._require_room(len(tokens))
        with context._lock:
            self.truncate(0)
            if cache is not None and context._write_state(self.seq, cache):
                self._tokens = tokens
            else:
                self._append(tokens)

    def close(self) -> None:
        """Free the sequence and its part of the KV cache."""
        if pending := self._release.detach():
            _, free, arguments, _ = pending
            del self._context._slots[self.seq]
            free(*arguments)

    def _checked_context(self) -> _Context:
        if not self._release.alive:
            raise ClosedError("This Slot is closed.")
        return self._context

    def _require_room(self, length: int) -> None:
        if length > self._context.n_ctx:
            raise ContextOverflowError(f"{length} tokens do not fit a context of {self._context.n_ctx}: raise n_ctx.")

    def _append(self, tokens: list[int]) -> None:
        context, batch, before = self._context, self._context._slot_batch, len(self._tokens)
        self._require_room(before + len(tokens))
        try:
            for start in range(0, len(tokens), context.n_batch):
                chunk = tokens[start : start + context.n_batch]
                batch.clear()
                is_last = start + len(chunk) == len(tokens)
                batch.add(chunk, seq=self.seq, position=before + start, outputs=1 if is_last else 0)
                context.decode(batch)
        except BaseException:
            # All or nothing, after Ctrl-C too, so that the tokens and the cache stay in step.
            del self._tokens[context.truncate(self.seq, before) :]
            raise
        self._tokens += tokens
