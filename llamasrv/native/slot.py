"""One sequence of a context, for writing a token loop of one's own."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from llamasrv.errors import ClosedError, ContextOverflowError, RequestError
from llamasrv.native import _state
from llamasrv.native._owner import Closing, process

if TYPE_CHECKING:
    from llamasrv.native.context import Context, Floats


def _give_back(context: Context, seq: int, born_in: int) -> None:
    if context._held is not None and born_in == process():
        context.truncate(seq, 0)


class Slot(Closing):
    """From `Context.slot()`. It keeps its tokens, so it can recompute whatever the cache cannot give back."""

    def __init__(self, context: Context, seq: int) -> None:
        self.seq = seq
        self._context = context
        self._tokens: list[int] = []
        self._release = weakref.finalize(self, _give_back, context, seq, process())
        self._release.atexit = False

    @property
    def tokens(self) -> list[int]:
        return list(self._tokens)

    def __len__(self) -> int:
        return len(self._tokens)

    def eval(self, tokens: Iterable[int], *, copy: bool = True) -> Floats:
        """Append any number of tokens, and return the logits of the next. See `Context.logits` for `copy`."""
        context = self._open()
        tokens = context.model.vocab.check(tokens)
        if not tokens:
            raise RequestError("eval needs at least one token.", "tokens")
        with context._lock:
            self._append(tokens)
            return context.logits(copy=copy)

    def truncate(self, length: int) -> None:
        """Go back to the first `length` tokens."""
        context = self._open()
        with context._lock:
            kept = context.truncate(self.seq, length)
            lost = self._tokens[kept:length]
            del self._tokens[kept:]
            self._append(lost)

    def fork(self) -> Slot:
        """Another slot with the same tokens, which are neither computed nor stored twice."""
        context = self._open()
        with context._lock:
            twin = context.slot()
            context.copy(self.seq, twin.seq)
            twin._tokens = self.tokens
            return twin

    def save(self) -> bytes:
        """The tokens and their KV cache, for `restore`."""
        context = self._open()
        with context._lock:
            return _state.pack(self._tokens, _state.identity(context), context._read_state(self.seq))

    def restore(self, saved: bytes) -> None:
        """Become what `save` saw. State from another build, file or setting is recomputed from its tokens."""
        context = self._open()
        tokens, cache = _state.unpack(saved, _state.identity(context))
        tokens = context.model.vocab.check(tokens)
        self._require_room(len(tokens))
        with context._lock:
            self.truncate(0)
            if cache is not None and context._write_state(self.seq, cache):
                self._tokens = tokens
            else:
                self._append(tokens)

    def close(self) -> None:
        """Give the sequence and its room back to the context."""
        if self._release.alive:
            self._release()
            del self._context._slots[self.seq]

    def _open(self) -> Context:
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
                batch.add(chunk, seq=self.seq, position=before + start, outputs=start + len(chunk) == len(tokens))
                context.decode(batch)
        except BaseException:
            # All or nothing, after Ctrl-C too, so that the tokens and the cache stay in step.
            del self._tokens[context.truncate(self.seq, before) :]
            raise
        self._tokens += tokens
