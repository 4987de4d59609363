"""GBNF grammars run by llama.cpp's own sampler: those that refer to tokens, or are past llguidance's limits.

One token may match both as a reference and as text, and llguidance would follow only one of the two.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from llamasrv.constraints.base import Constraint
from llamasrv.constraints.gbnf_check import check_branching
from llamasrv.constraints.gbnf_syntax import ParsedGbnf
from llamasrv.constraints.token_table import TokenTable
from llamasrv.errors import DecodeError
from llamasrv.native.grammar import Grammar
from llamasrv.native.sampler import top_token_ids

# An ambiguous grammar can double its work with each character. Its request then fails, so that it stalls no others.
MAX_STEP_SECONDS = 0.25

_SHORT_PIECE_BYTES = 4
_MAX_SHORTLIST = 256
_NO_TOKENS = np.zeros(0, np.intp)


def compile_native(parsed: ParsedGbnf, table: TokenTable) -> Callable[[], Constraint]:
    """Check that llama.cpp can take a grammar, and return a factory of constraints for it."""
    check_branching(parsed)
    # llama.cpp aborts when it factors out the start of a set of tokens. It leaves a group of two alternatives alone.
    parts = (f"({part.text}|{part.text})" if part.kind == "token" else part.text for part in parsed.lexemes)
    grammar = Grammar.parse(table.vocab, "".join(parts))
    # llama.cpp would match a special token by its text, but that text is left out of the reply.
    hidden = frozenset() if parsed.has_token_refs else table.markers - table.eog
    return lambda: NativeGbnf(grammar.copy(), table, hidden)


class NativeGbnf:
    """The state of one sequence in a GBNF grammar."""

    def __init__(self, grammar: Grammar, table: TokenTable, hidden: frozenset[int]) -> None:
        self._hidden = hidden
        self._grammar = grammar
        self._table = table

    def allowed(self, tokens: Sequence[int]) -> int:
        grammar = self._grammar.copy() if len(tokens) > 1 else self._grammar
        for index, token in enumerate(tokens):
            if token in self._hidden or not grammar.permits(np.array([token]))[0]:
                return index
            if token in self._table.eog or index + 1 == len(tokens) or not self._advance(grammar, token):
                return index + 1
        return 0

    def prepare(self) -> None:
        """Do nothing: `mask` can usually do with the most likely tokens."""

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        # Checking the whole vocabulary is slow, so try the most likely tokens first.
        permitted = self._permitted(top_token_ids(logits, 2 * keep)) if 0 < keep <= _MAX_SHORTLIST else _NO_TOKENS
        if len(permitted) < max(keep, 1):
            permitted = self._permitted(np.arange(len(self._table.pieces)))
        if not len(permitted):
            raise DecodeError("The grammar has reached a dead end: it allows no token, and no end of the reply")
        kept = logits[permitted]
        logits.fill(-np.inf)
        logits[permitted] = kept

    def accept(self, token: int) -> None:
        if not self._advance(self._grammar, token):
            raise DecodeError("The grammar has reached a dead end: it does not allow the token that was drawn")

    def forced(self) -> list[int]:
        """Return no tokens: llama.cpp cannot tell what text must follow."""
        return []

    def finished(self) -> bool:
        """Return False: the model ends the reply itself."""
        return False

    def _permitted(self, candidates: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the candidates that the grammar allows.

        Short tokens are checked first, so that work that is exponential in a token's length hits the deadline early.
        """
        deadline = time.thread_time() + MAX_STEP_SECONDS
        candidates = candidates[~np.isin(candidates, list(self._hidden))]
        length_groups = self._table.lengths[candidates] // _SHORT_PIECE_BYTES
        permitted = np.zeros(len(candidates), np.bool_)
        for group in np.unique(length_groups):
            members = length_groups == group
            permitted[members] = self._grammar.permits(candidates[members])
            check_time(deadline)
        return candidates[permitted]

    def _advance(self, grammar: Grammar, token: int) -> bool:
        """Accept `token` if it is allowed."""
        deadline = time.thread_time() + MAX_STEP_SECONDS
        is_accepted = grammar.accept(token)
        check_time(deadline)
        return is_accepted


def check_time(deadline: float) -> None:
    """Raise `DecodeError` if this thread's CPU time is past `deadline`."""
    if time.thread_time() > deadline:
        raise DecodeError("The grammar is too ambiguous to follow. Give its alternatives different starts")
