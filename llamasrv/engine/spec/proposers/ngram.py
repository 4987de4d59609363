"""Prompt lookup decoding: draft tokens from n-gram matches in the prompt and in earlier output."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable

from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.proposers.base import Proposal
from llamasrv.engine.spec.proposers.lookup import (
    PRIOR_BY_MATCH_LENGTH,
    LookupProposer,
    LookupState,
    MatchKind,
    build_index,
    find_matches,
    sampling_mode,
)
from llamasrv.engine.spec.proposers.ngram_index import MAX_MATCH, NgramIndex

# These bound the memory: about 1.3 MB for each running sequence, and 3 MB for each scope's history.
MAX_PROMPT_TOKENS = 2**15
MAX_HISTORY_TOKENS = 2**17
MAX_HISTORY_SCOPES = 16

MAX_SKIPPED_LOOKUPS = 4


class NgramProposer(LookupProposer):
    """Looks in the sequence's prompt, in its output so far, and in the earlier outputs of its scope."""

    name = "ngram"

    def __init__(self, eog: frozenset[int]) -> None:
        super().__init__(eog)
        self._histories: OrderedDict[Hashable, NgramIndex] = OrderedDict()

    def prepare(self, sequence: Sequence) -> None:
        if sequence not in self._states:
            index = build_index(sequence.tokens[-MAX_PROMPT_TOKENS:])
            self._states[sequence] = LookupState(index, len(sequence.tokens))

    def propose(self, sequence: Sequence, max_tokens: int, min_prob: float) -> Proposal | None:
        self.prepare(sequence)
        state = self._states[sequence]
        if len(sequence.tokens) < state.skip_until:
            return None
        state.index.extend(sequence.tokens[state.known :])
        self._record_acceptance(sequence, state)
        matches = find_matches(state.index, sequence, is_own=True)
        if not sequence.is_seeded and (history := self._histories.get(sequence.scope)):
            matches += find_matches(history, sequence, is_own=False)
        proposal = self._proposal(sequence, state, matches, max_tokens, min_prob)
        if proposal is None and sequence.constraint is None:
            # A match grows by one with each token, so there is no need to look again until it could be long enough.
            matched = matches[0].length if matches else 0
            missing = self._min_useful_match(sequence, state, min_prob) - matched
            state.skip_until = len(sequence.tokens) + min(MAX_SKIPPED_LOOKUPS, missing)
        return proposal

    def _min_useful_match(self, sequence: Sequence, state: LookupState, min_prob: float) -> int:
        """Return the shortest match length whose acceptance rate reaches `min_prob`."""
        for bucket in PRIOR_BY_MATCH_LENGTH:
            for is_from_history in (False, True):
                kind = MatchKind(bucket, False, is_from_history, False, sampling_mode(sequence))
                if self._accept_prob(sequence, state, kind) >= min_prob:
                    return bucket
        return MAX_MATCH

    def forget(self, sequence: Sequence) -> None:
        """Drop the sequence's state, and add its output to its scope's history."""
        if self._states.pop(sequence, None) is None:
            return
        # The prompt's last tokens are kept too, so that the start of the next output has something to match.
        start = max(0, sequence.prompt_length - 2, len(sequence.tokens) - MAX_HISTORY_TOKENS // 2)
        history = self._histories.pop(sequence.scope, None) or NgramIndex(table_bits=16)
        if len(history.tokens) + len(sequence.tokens) - start > MAX_HISTORY_TOKENS:
            kept = history.tokens[-MAX_HISTORY_TOKENS // 2 :], bytes(history.forced[-MAX_HISTORY_TOKENS // 2 :])
            history = NgramIndex(table_bits=16)
            history.extend(*kept)
        forced = bytes([at in sequence.forced for at in range(start, len(sequence.tokens))])
        history.extend(sequence.tokens[start:], forced)
        self._histories[sequence.scope] = history
        if len(self._histories) > MAX_HISTORY_SCOPES:
            self._histories.popitem(last=False)
