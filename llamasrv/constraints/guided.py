"""Constraints run by llguidance, from grammars in its Lark syntax."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from llamasrv.engine.constraint import Constraint
from llamasrv.engine.grammars.table import TokenTable
from llamasrv.errors import DecodeError, RequestError

CACHE_BYTES = 32 << 20
MAX_GRAMMAR_BYTES = 4 << 20

_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance does not say how much memory a grammar takes. These bound what typical schemas were seen to take.
_BYTES_PER_GRAMMAR = 256 << 10
_BYTES_PER_CHARACTER = 64
# For each byte of a bit mask, the highest logits that its eight tokens may have.
_CEILINGS = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), np.inf, -np.inf
).astype(np.float32)


class Guided:
    """One reply's place in a grammar."""

    def __init__(self, matcher: LLMatcher, table: TokenTable) -> None:
        self._matcher = matcher
        self._eog = table.eog

    def allowed(self, tokens: Sequence[int]) -> int:
        if self._matcher.is_stopped():
            return int(len(tokens) > 0 and tokens[0] in self._eog and self.finished())
        return self._matcher.validate_tokens(list(tokens))

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        np.minimum(logits, _CEILINGS.take(bits, axis=0).reshape(-1)[: len(logits)], out=logits)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def finished(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise DecodeError(f"The grammar cannot go on: {_brief(self._matcher.get_error())}")


class GrammarCache:
    """Compiles grammars for one vocabulary, and keeps those used last. Threads may share it."""

    def __init__(self, table: TokenTable, capacity: int = CACHE_BYTES) -> None:
        self.size = 0
        self._table = table
        self._capacity = capacity
        self._entries: OrderedDict[str, tuple[LLMatcher, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str, write: Callable[[], str], param: str) -> Callable[[], Constraint]:
        """A maker of fresh constraints for the grammar that `write` returns. It is called only if `key` is new."""
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
        matcher = entry[0] if entry else self._add(key, write(), param)
        return lambda: Guided(matcher.deep_copy(), self._table)

    def _add(self, key: str, lark: str, param: str) -> LLMatcher:
        if len(lark) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"The grammar for {param} is larger than {MAX_GRAMMAR_BYTES:,} bytes", param)
        with _panics_refused(param):
            matcher = LLMatcher(self._table.tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
        # Some grammars fail only at their first mask. That one is also the slowest, and every copy inherits the work.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"{param} cannot be enforced: {_brief(matcher.get_error())}", param)
        cost = _BYTES_PER_GRAMMAR + _BYTES_PER_CHARACTER * len(lark) + len(key)
        with self._lock:
            if key not in self._entries and cost <= self._capacity:
                self._entries[key] = matcher, cost
                self.size += cost
            while self.size > self._capacity:
                self.size -= self._entries.popitem(last=False)[1][1]
        return matcher


def grammar_error(lark: str, param: str) -> str:
    """Why llguidance refuses a grammar that names no tokens, or nothing if it does not."""
    with _panics_refused(param):
        # Unlike `validate_grammar`, the constructor lets go of the GIL, and so of the engine.
        matcher = LLMatcher(_byte_tokenizer(), LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
    return _brief(matcher.get_error()) if matcher.is_error() else ""


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


@contextmanager
def _panics_refused(param: str) -> Iterator[None]:
    """A panic in Rust is a `BaseException` that cannot be imported, and would pass every handler above."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        raise RequestError(f"{param} cannot be enforced: llguidance failed with: {error}"[:400], param) from None


def _brief(error: str) -> str:
    """The reason, without llguidance's excerpt of a grammar that the caller never saw."""
    lines = [line.strip() for line in error.splitlines()]
    reasons = [line for line in lines if line.startswith("error: ")] or lines
    reason = reasons[0].removeprefix("error: ")
    return (reason.split("): ", 1)[-1] if reason.startswith("at ") else reason)[:300]
