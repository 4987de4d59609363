"""GBNF constraints, run by llama.cpp's own sampler so that a grammar means what it means there."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from llamasrv.engine.constraint import Constraint
from llamasrv.engine.grammars.gbnf_check import check_gbnf
from llamasrv.engine.grammars.table import TokenTable
from llamasrv.errors import DecodeError
from llamasrv.native.grammar import Grammar
from llamasrv.native.sampler import likeliest

# An ambiguous grammar can double its work with each character. Its request ends, so that the others go on.
MAX_STEP_SECONDS = 0.25

_SHORT_PIECE = 4
_LONGEST_SHORTLIST = 256
_NONE = np.zeros(0, np.intp)


def compile_gbnf(text: str, table: TokenTable) -> Callable[[], Constraint]:
    """A maker of fresh constraints for a grammar."""
    checked = check_gbnf(text)
    grammar = Grammar.parse(table.vocab, checked.text)
    return lambda: GbnfConstraint(grammar.copy(), table, checked.names_tokens)


class GbnfConstraint:
    """One reply's place in a grammar."""

    def __init__(self, grammar: Grammar, table: TokenTable, names_tokens: bool) -> None:
        self._grammar = grammar
        self._table = table
        self._names_tokens = names_tokens
        self._eog = np.fromiter(table.eog, np.int32)
        self._bytes = np.fromiter(table.byte_tokens, np.int32)
        self._byte_tokens = np.fromiter(table.byte_tokens.values(), np.int32)

    def allowed(self, tokens: Sequence[int]) -> int:
        grammar = self._grammar.copy() if len(tokens) > 1 else self._grammar
        for index, token in enumerate(tokens):
            # llama.cpp matches a marker by its spelling, which the reply would then lack.
            is_hidden = self._table.hidden[token] and not self._names_tokens
            if is_hidden or not grammar.permits(np.array([token]))[0]:
                return index
            if token in self._table.eog or index + 1 == len(tokens) or not self._advance(grammar, token):
                return index + 1
        return 0

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        permitted = self._permitted(likeliest(logits, 2 * keep)) if 0 < keep <= _LONGEST_SHORTLIST else _NONE
        if len(permitted) < max(keep, 1):
            permitted = self._permitted(self._possible())
        if not len(permitted):
            raise DecodeError("The grammar has reached a dead end: it allows no token, and no end of the reply")
        kept = logits[permitted]
        logits.fill(-np.inf)
        logits[permitted] = kept

    def accept(self, token: int) -> None:
        if not self._advance(self._grammar, token):
            raise DecodeError("The grammar has reached a dead end: it does not allow the token that was drawn")

    def forced(self) -> list[int]:
        """llama.cpp cannot say what text must follow."""
        return []

    def finished(self) -> bool:
        if self._names_tokens or not self._grammar.permits(self._eog).any():
            return False
        if self._grammar.permits(self._byte_tokens).any():
            return False
        # A vocabulary may lack a byte as a token of its own, and still have tokens that start with it.
        return self._table.eog.issuperset(self._permitted(self._possible()).tolist())

    def _possible(self) -> NDArray[np.intp]:
        """The tokens whose first byte may come next. That rules out most far sooner than llama.cpp would."""
        first_bytes = np.ones(256, np.bool_)
        if not self._names_tokens:
            first_bytes[self._bytes] = self._grammar.permits(self._byte_tokens)
        possible = first_bytes.take(self._table.first_bytes)
        possible[self._eog] = True
        return np.flatnonzero(possible)

    def _permitted(self, candidates: NDArray[np.intp]) -> NDArray[np.intp]:
        """Short tokens are tried first, so that work which grows with each character is noticed before it explodes."""
        deadline = time.thread_time() + MAX_STEP_SECONDS
        if not self._names_tokens:
            candidates = candidates[~self._table.hidden[candidates]]
        tiers = self._table.lengths[candidates] // _SHORT_PIECE
        permitted = np.zeros(len(candidates), np.bool_)
        for tier in np.unique(tiers):
            members = tiers == tier
            permitted[members] = self._grammar.permits(candidates[members])
            _check_time(deadline)
        return candidates[permitted]

    def _advance(self, grammar: Grammar, token: int) -> bool:
        """A long token goes in byte by byte, for the same reason."""
        deadline = time.thread_time() + MAX_STEP_SECONDS
        piece, byte_tokens = self._table.pieces[token], self._table.byte_tokens
        in_bytes = len(piece) > _SHORT_PIECE and not self._names_tokens and byte_tokens.keys() >= set(piece)
        for step in [byte_tokens[byte] for byte in piece] if in_bytes else [token]:
            if not grammar.accept(step):
                return False
            _check_time(deadline)
        return True


def _check_time(deadline: float) -> None:
    if time.thread_time() > deadline:
        raise DecodeError("The grammar is too ambiguous to follow. Give its alternatives different starts")
