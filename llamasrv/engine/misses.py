"""Logs why a long prompt was computed although a prompt with nearly the same text was cached."""

from __future__ import annotations

import logging
from array import array

from llamasrv.engine.kv.cache import KVCache
from llamasrv.engine.sequence import Sequence

logger = logging.getLogger("llamasrv.engine")

MIN_COMPUTED_TOKENS = 512
# Two prompts are near if half of so many pieces of what one had to compute, each of so many tokens, are in the other.
N_PIECES, PIECE_TOKENS = 8, 32
MAX_COMPARED = 4


class MissLog:
    """Notes a near miss at admission, and logs it when its cost is known. The line has none of the text."""

    def __init__(self, kv_cache: KVCache, end_tokens: frozenset[int]) -> None:
        self._kv_cache, self._end_tokens = kv_cache, end_tokens
        self.pending: dict[Sequence, int] = {}
        """For each sequence that missed, the token at which it parts from the cached prompt."""

    def note(self, sequence: Sequence) -> None:
        """Look for a near prompt to that of a sequence that has just been admitted."""
        cached, length = sequence.computed, sequence.prompt_length
        if length - cached < MIN_COMPUTED_TOKENS or not (sequence.max_cached_length and sequence.reuse_prefix):
            return
        prompt = sequence.tokens[:length]
        for common, other in self._kv_cache.nearest_idle(sequence.scope, prompt, MAX_COMPARED):
            # A prompt that only goes on from a cached one has missed nothing.
            if common < min(len(other), length - MIN_COMPUTED_TOKENS) and _is_near(prompt[common:], other[common:]):
                self.pending[sequence] = common
                return

    def report(self, sequence: Sequence, now: float) -> None:
        """Log a sequence's miss, if it had one and its prompt has now been computed."""
        if sequence in self.pending and sequence.computed >= sequence.prompt_length:
            common = self.pending.pop(sequence)
            logger.info(
                "A prompt parts from a nearly equal cached one at token %d, in message %d. So %d of its %d tokens were "
                "computed, in %.1f s.",
                common,
                1 + sum(token in self._end_tokens for token in sequence.tokens[:common]),
                sequence.prompt_length - (sequence.cached or 0),
                sequence.prompt_length,
                now - (sequence.stats.admitted or now),
            )


def _is_near(computed: array[int], cached: array[int]) -> bool:
    # The new prompt may be far longer, so the pieces come from the shorter of the two.
    shorter, longer = sorted((computed, cached), key=len)
    text, starts = longer.tobytes(), range(0, len(shorter) - PIECE_TOKENS, max(1, len(shorter) // N_PIECES))
    found = sum(shorter[start : start + PIECE_TOKENS].tobytes() in text for start in starts)
    return len(shorter) >= MIN_COMPUTED_TOKENS // 2 and 2 * found >= len(starts)
