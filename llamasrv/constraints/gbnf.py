"""GBNF constraints. llguidance runs them, except for the few that need llama.cpp's own sampler."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from llamasrv.constraints.base import Constraint
from llamasrv.constraints.gbnf_lark import to_lark
from llamasrv.constraints.gbnf_native import check_time, compile_native
from llamasrv.constraints.gbnf_simplify import simplify
from llamasrv.constraints.gbnf_syntax import ParsedGbnf
from llamasrv.constraints.guided import GrammarCache, Guided
from llamasrv.constraints.token_table import TokenTable
from llamasrv.errors import RequestError
from llamasrv.native.sampler import top_token_ids

# Polynomial time can still be long, and llguidance counts only some of its work.
MAX_STEP_SECONDS = 1.0

_MAX_SHORTLIST = 256


def compile_gbnf(text: str, table: TokenTable, cache: GrammarCache) -> Callable[[], Constraint]:
    """Validate and compile a grammar, and return a factory of constraints for it."""
    parsed = ParsedGbnf(text)
    lark = None if parsed.has_token_refs else to_lark(simplify(parsed.rules))
    if lark is None:
        return compile_native(parsed, table)
    try:
        matcher = cache.matcher(lark, lambda: lark, "grammar")
    except RequestError:
        # It is past one of llguidance's limits, and llama.cpp has different ones.
        with suppress(RequestError):
            return compile_native(parsed, table)
        raise
    return lambda: _GuidedGbnf(matcher.deep_copy(), table)


class _GuidedGbnf(Guided):
    """Adds a shortcut and a deadline, because a parser that reads every character can be slow."""

    def accept(self, token: int) -> None:
        deadline = time.thread_time() + MAX_STEP_SECONDS
        super().accept(token)
        check_time(deadline)

    def prepare(self) -> None:
        """Do nothing: `mask` can usually do with the most likely tokens."""

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        deadline = time.thread_time() + MAX_STEP_SECONDS
        # The most likely tokens are often enough.
        permitted = []
        for token in top_token_ids(logits, 4 * keep).tolist() if 0 < keep <= _MAX_SHORTLIST else ():
            if self.allowed([token]):
                permitted.append(token)
            check_time(deadline)
        if len(permitted) >= max(keep, 1):
            kept = logits[permitted]
            logits.fill(-np.inf)
            logits[permitted] = kept
        else:
            super().mask(logits, keep)
            check_time(deadline)
