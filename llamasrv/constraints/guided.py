"""Constraints run by llguidance, from grammars in its Lark syntax."""

from __future__ import annotations

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from llamasrv.constraints.base import Constraint
from llamasrv.constraints.token_table import TokenTable, byte_tokenizer
from llamasrv.errors import DecodeError, RequestError

CACHE_BYTES = 32 << 20
MAX_GRAMMAR_BYTES = 4 << 20

# llguidance's defaults end a reply halfway on grammars within our limits, such as an object of 501 optional properties.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000, step_max_items=2_000_000, step_lexer_fuel=4_000_000, verbose_errors=False
)
# A matcher over bytes only saves forward passes, so its lower limits make it give up on a great deal of fixed text.
_BYTE_LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=200_000, verbose_errors=False)
# Only a mask renews the lexer's fuel, and greedy sampling may never need one. A long reply would then run out.
_MAX_TOKENS_BETWEEN_MASKS = 16
# llguidance does not say how much memory a grammar takes. These bound what typical schemas were seen to take.
_BYTES_PER_GRAMMAR = 256 << 10
_BYTES_PER_CHARACTER = 64
# For each byte of a bit mask, an upper bound on the logits of its eight tokens: inf if allowed, else -inf.
_LOGIT_CAPS = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), np.inf, -np.inf
).astype(np.float32)


class Guided(Constraint):
    """The state of one sequence in an llguidance grammar."""

    def __init__(self, matcher: LLMatcher, table: TokenTable) -> None:
        self._matcher = matcher
        self._eog = table.eog
        self._tokens_since_mask = 0
        self._bitmask: bytes | None = None
        """For the next token, once it has been computed."""

    def allowed(self, tokens: Sequence[int]) -> int:
        if self._matcher.is_stopped():
            return int(len(tokens) > 0 and tokens[0] in self._eog and self.finished())
        return self._matcher.validate_tokens(list(tokens))

    def prepare(self) -> None:
        self._next_bitmask()

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        bits = np.frombuffer(self._next_bitmask(), np.uint8)
        self._raise_if_failed()
        np.minimum(logits, _LOGIT_CAPS.take(bits, axis=0).reshape(-1)[: len(logits)], out=logits)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._tokens_since_mask += 1
        self._bitmask = None
        if self._tokens_since_mask >= _MAX_TOKENS_BETWEEN_MASKS and not self._matcher.is_stopped():
            self._next_bitmask()
        self._raise_if_failed()

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def finished(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def fork(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()  # noqa: SLF001
        return other

    def _next_bitmask(self) -> bytes:
        if self._bitmask is None:
            self._bitmask, self._tokens_since_mask = self._matcher.compute_bitmask(), 0
        return self._bitmask

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise DecodeError(f"The grammar cannot go on: {_short_reason(self._matcher.get_error())}")


class GrammarCache:
    """An LRU cache of compiled grammars for one vocabulary. Thread-safe."""

    def __init__(self, table: TokenTable, capacity: int = CACHE_BYTES) -> None:
        self.size = 0
        self._table = table
        self._capacity = capacity
        self._entries: OrderedDict[str, tuple[LLMatcher, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str, write: Callable[[], str], param: str) -> Callable[[], Constraint]:
        """Return a factory of constraints for the grammar that `write` returns. It is called only on a cache miss."""
        matcher = self.matcher(key, write, param)
        return lambda: Guided(matcher.deep_copy(), self._table)

    def matcher(self, key: str, write: Callable[[], str], param: str, *, over_bytes: bool = False) -> LLMatcher:
        """Like `get`, but return the shared matcher, to be copied.

        If `over_bytes`, its tokens are single bytes, and it is only for finding fixed text: it may be in error.
        """
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
        return entry[0] if entry else self._compile(key, write(), param, over_bytes)

    def _compile(self, key: str, lark: str, param: str, over_bytes: bool) -> LLMatcher:
        tokenizer, limits = (byte_tokenizer(), _BYTE_LIMITS) if over_bytes else (self._table.tokenizer, _LIMITS)
        if len(lark) > MAX_GRAMMAR_BYTES:
            raise RequestError(f"The grammar for {param} is larger than {MAX_GRAMMAR_BYTES:,} bytes", param)
        with _panic_as_request_error(param):
            matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        # Some grammars fail only at their first mask. That one is also the slowest, and every copy inherits the work.
        matcher.compute_bitmask()
        if matcher.is_error() and not over_bytes:
            raise RequestError(f"{param} cannot be enforced: {_short_reason(matcher.get_error())}", param)
        cost = _BYTES_PER_GRAMMAR + _BYTES_PER_CHARACTER * len(lark) + len(key)
        with self._lock:
            if key not in self._entries and cost <= self._capacity:
                self._entries[key] = matcher, cost
                self.size += cost
            while self.size > self._capacity:
                _, (_, evicted_cost) = self._entries.popitem(last=False)
                self.size -= evicted_cost
        return matcher


def byte_matcher(lark: str, param: str) -> LLMatcher:
    """Return a matcher over bytes, for a grammar that refers to no token ids. It may be in error."""
    with _panic_as_request_error(param):
        # Unlike `validate_grammar`, the constructor releases the GIL, so the engine keeps running.
        return LLMatcher(byte_tokenizer(), LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)


def next_bytes(matcher: LLMatcher) -> list[int]:
    """Return the bytes that a matcher over bytes allows next."""
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    return list(map(int, np.flatnonzero(bits[:256])))


def grammar_error(lark: str, param: str) -> str:
    """Return llguidance's error for a grammar that refers to no token ids, or "" if it compiles."""
    matcher = byte_matcher(lark, param)
    return _short_reason(matcher.get_error()) if matcher.is_error() else ""


@contextmanager
def _panic_as_request_error(param: str) -> Iterator[None]:
    """Convert a Rust panic. It is a `BaseException` that cannot be imported, and would escape every handler."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        raise RequestError(f"{param} cannot be enforced: llguidance failed with: {error}"[:400], param) from None


def _short_reason(error: str) -> str:
    """Return the reason in an llguidance error, without the excerpt of a grammar that the caller never saw."""
    lines = [line.strip() for line in error.splitlines()]
    reasons = [line for line in lines if line.startswith("error: ")] or lines
    reason = reasons[0].removeprefix("error: ")
    return (reason.split("): ", 1)[-1] if reason.startswith("at ") else reason)[:300]
