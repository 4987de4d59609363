"""Predicted outputs: draft tokens from the text that a request says its output will largely repeat."""

from __future__ import annotations

from array import array
from collections import abc

from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.proposers.base import Chunk, Proposal
from llamasrv.engine.spec.proposers.lookup import (
    LookupProposer,
    LookupState,
    build_index,
    find_matches,
)
from llamasrv.engine.spec.proposers.ngram_index import MAX_MATCH, NgramIndex


class PredictionProposer(LookupProposer):
    """Looks in the request's predicted output, and counts how many of its tokens were accepted."""

    name = "prediction"

    def prepare(self, sequence: Sequence) -> None:
        self._state(sequence)

    def propose(self, sequence: Sequence, max_tokens: int, min_prob: float) -> Proposal | None:
        state = self._state(sequence)
        if state is None:
            return None
        matches = find_matches(state.index, sequence, is_own=True)
        return self._proposal(sequence, state, matches, max_tokens, min_prob)

    def observe(self, chunks: abc.Sequence[Chunk]) -> None:
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.request.prediction and (state := self._state(sequence)):
                new = range(state.known, len(sequence.tokens))
                n_predicted = sum(self._was_predicted(state.index, sequence, at) for at in new)
                sequence.stats.predicted = min(len(sequence.request.prediction), sequence.stats.predicted + n_predicted)
                self._record_acceptance(sequence, state)

    def forget(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)

    def _was_predicted(self, index: NgramIndex, sequence: Sequence, at: int) -> bool:
        """Return whether the prediction has token `at`. It ignores what was drafted, so `usage` ignores the load."""
        found = index.matches(sequence.tokens[max(0, at - MAX_MATCH) : at])
        if not found:
            return False
        _, position = max(found)
        return index.tokens[position] == sequence.tokens[at]

    def _state(self, sequence: Sequence) -> LookupState | None:
        if sequence.request.prediction and sequence not in self._states:
            # The index starts with the prompt's last tokens, so that the first output token can be looked up too.
            prompt_end = sequence.tokens[max(0, sequence.prompt_length - MAX_MATCH) : sequence.prompt_length]
            index = build_index(prompt_end + array("i", sequence.request.prediction))
            self._states[sequence] = LookupState(index, sequence.prompt_length)
        return self._states.get(sequence)
