"""Keeps the logprobs of prompts that were scored, so that another with the same prefix can start from the KV cache.

That holds no logits, so without these a request with `echo` would have to compute all of its prompt.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from llamasrv.engine.kv.prefix_index import PrefixIndex
from llamasrv.engine.output.logprobs import Logprob
from llamasrv.engine.sched.schedulable import MIN_SHARED_PREFIX, Schedulable

# Alternatives count too. This many take about 45 MB.
MAX_LOGPROBS = 200_000
MAX_COMPARED = 8


@dataclass(eq=False)
class _Scored:
    logprobs: list[Logprob]
    """Its sequence goes on adding to them while that runs."""
    size: int
    request: int
    """The id of its request's output queue."""
    is_running: bool = True
    exact: int = 0
    """How many are bit for bit what a seeded request would get."""


class PromptScores:
    """An LRU cache, by scope and by the number of alternatives."""

    def __init__(self) -> None:
        self._index = PrefixIndex[_Scored]()
        self._entries = OrderedDict[_Scored, None]()
        self._running: dict[Schedulable, _Scored] = {}
        self._size = 0

    def reuse(self, sequence: Schedulable, *, may_use_exact: bool) -> bool:
        """Give a waiting sequence the logprobs that are known. Returns whether it should wait for more of them.

        One that must repeat takes only its own request's, and with `may_use_exact` those that are exact.
        """
        own, should_wait = sequence.prompt_scores, False
        if own is None or not sequence.reuse_prefix or len(own) >= sequence.prompt_length:
            return False
        nearest = self._index.nearest(_scope(sequence), sequence.tokens[: sequence.prompt_length])
        for (common, entry), _ in zip(nearest, range(MAX_COMPARED), strict=False):
            if sequence.is_repeatable and entry.request != sequence.output_queue.id:
                common = min(common, entry.exact * may_use_exact)
            if min(common, len(entry.logprobs)) > len(own):
                own += entry.logprobs[len(own) : common]
                sequence.next_logprob = len(own)
                self._entries.move_to_end(entry)
            should_wait = should_wait or (entry.is_running and common >= len(own) + MIN_SHARED_PREFIX)
        return should_wait

    def add(self, sequence: Schedulable) -> None:
        """Note a sequence that starts to run."""
        if sequence.prompt_scores is not None and sequence.cached is None:
            size = sequence.prompt_length * (1 + sequence.n_alternatives)
            entry = self._running[sequence] = _Scored(sequence.prompt_scores, size, sequence.output_queue.id)
            self._index.put(entry, _scope(sequence), sequence.tokens[: sequence.prompt_length])
            self._entries[entry], self._size = None, self._size + size
            while self._size > MAX_LOGPROBS:
                oldest, _ = self._entries.popitem(last=False)
                self._index.discard(oldest)
                self._size -= oldest.size

    def release(self, sequence: Schedulable, exact: int) -> None:
        """Note that a sequence runs no more. Its first `exact` cells are as a seeded request computes them."""
        if entry := self._running.pop(sequence, None):
            entry.is_running, entry.exact = False, exact


def _scope(sequence: Schedulable) -> Hashable:
    return sequence.scope, sequence.n_alternatives
