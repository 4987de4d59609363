"""GBNF constraints. llguidance runs them all: llama.cpp's own sampler can take exponential time within one call."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from llamasrv.constraints.base import Constraint
from llamasrv.constraints.gbnf_lark import to_lark
from llamasrv.constraints.gbnf_simplify import simplify
from llamasrv.constraints.gbnf_syntax import ParsedGbnf
from llamasrv.constraints.gbnf_tokens import TokenGbnf
from llamasrv.constraints.guided import GrammarCache, Guided
from llamasrv.constraints.token_table import TokenTable
from llamasrv.errors import DecodeError
from llamasrv.native.runtime.stack import with_stack
from llamasrv.native.sampling.sampler import top_token_ids

# Polynomial time can still be long, and llguidance counts only some of its work.
MAX_STEP_SECONDS = 1.0

_MAX_SHORTLIST = 256
# llguidance compiles rules by recursion. This is about twice the stack that it takes for each level.
_STACK_BYTES_PER_LEVEL = 12_000
_SAFE_DEPTH = 100


def compile_gbnf(text: str, table: TokenTable, cache: GrammarCache) -> Callable[[], Constraint]:
    """Validate and compile a grammar, and return a factory of constraints for it."""
    parsed = ParsedGbnf(text, table.vocab)
    lark, depth = to_lark(simplify(parsed.rules), table.escape)
    compile_ = partial(cache.matcher, lark, lambda: lark, "grammar")
    matcher = compile_() if depth <= _SAFE_DEPTH else with_stack(depth * _STACK_BYTES_PER_LEVEL, compile_)
    if parsed.has_token_refs:
        return lambda: TokenGbnf([_GuidedGbnf(matcher.deep_copy(), table)], table.escape, table.eog)
    return lambda: _GuidedGbnf(matcher.deep_copy(), table)


class _GuidedGbnf(Guided):
    """Adds a shortcut and a deadline, because a parser that reads every character can be slow."""

    def accept(self, token: int) -> None:
        deadline = time.thread_time() + MAX_STEP_SECONDS
        super().accept(token)
        _check_time(deadline)

    def prepare(self) -> None:
        """Do nothing: `mask` can usually do with the most likely tokens."""

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        deadline = time.thread_time() + MAX_STEP_SECONDS
        # The most likely tokens are often enough.
        permitted = []
        for token in top_token_ids(logits, 4 * keep).tolist() if 0 < keep <= _MAX_SHORTLIST else ():
            if self.allowed([token]):
                permitted.append(token)
            _check_time(deadline)
        if len(permitted) >= max(keep, 1):
            kept = logits[permitted]
            logits.fill(-np.inf)
            logits[permitted] = kept
        else:
            super().mask(logits, keep)
            _check_time(deadline)


def _check_time(deadline: float) -> None:
    if time.thread_time() > deadline:
        raise DecodeError("The grammar is too ambiguous to follow. Give its alternatives different starts")
