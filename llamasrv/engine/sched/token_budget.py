"""How many tokens the next batch may have, so that a long prompt does not stall the sequences that are streaming."""

from __future__ import annotations

from collections.abc import Sequence

from llamasrv.engine.sched.schedulable import Schedulable

# While other sequences are streaming, a prompt is cut into chunks that take about this long.
MAX_CHUNK_SECONDS = 0.25
# A smaller chunk misses llama.cpp's tiled kernels, and the whole prompt then costs far more.
MIN_CHUNK_TOKENS = 64
# Beside streams, a prompt leaves this share of the largest batch to their draft tokens.
DRAFT_SHARE = 1 / 16


class TokenBudget:
    """Learns the size of a prompt's chunks from the time that large passes take."""

    def __init__(self, n_batch: int, *, uploads_weights: bool = False) -> None:
        """If each chunk `uploads_weights`, a small one takes nearly as long as a large one, so none is cut."""
        self._n_batch = n_batch
        self._chunk_size = self._min_chunk_size = n_batch if uploads_weights else MIN_CHUNK_TOKENS
        self.seconds_per_token = 0.0
        """That of the last large pass, or 0 before there was one."""

    def tokens(self, running: Sequence[Schedulable], *, has_drafts: bool) -> int:
        streaming = uncomputed = 0
        for sequence in running:
            streaming += sequence.stats.first_token is not None
            uncomputed += sequence.uncomputed
        budget = streaming + self._chunk_size if streaming else self._n_batch
        # A remainder that is too small for the tiled kernels joins this batch. The ends of seven prompts, of 133
        # tokens in all, take 0.69 of the time in one batch that they take in two.
        budget = uncomputed if budget < uncomputed < budget + MIN_CHUNK_TOKENS else budget
        if streaming and has_drafts:
            return min(budget, max(streaming + 1, int(self._n_batch * (1 - DRAFT_SHARE))))
        return budget

    def observe(self, n_tokens: int, seconds: float) -> None:
        """Learn from a forward pass."""
        if n_tokens >= MIN_CHUNK_TOKENS:
            self.seconds_per_token = seconds / n_tokens
            self._chunk_size = max(self._min_chunk_size, int(n_tokens * MAX_CHUNK_SECONDS / seconds))
