"""The base of `ngram` and `prediction`: find where the last few tokens occurred before, and draft what followed.

A proposal costs nothing to check, since the true token comes a step later whether or not it was drafted. So the
acceptance rate of each kind of match is learned all the time, even while no draft is worth running.

In replays of edits and summaries, shorter drafts, longer searches, resuming after an edit and stopping at the ends of
lines each gain under 1%.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.acceptance import AcceptanceRate
from llamasrv.engine.spec.proposers.base import Proposal, Proposer
from llamasrv.engine.spec.proposers.ngram_index import MAX_MATCH, NgramIndex

# A token that does not pay by itself may still fill a matmul tile, down to this share of the break-even probability.
MIN_TAIL_PROB_RATIO = 0.2
# Matches are bucketed by length. These are each bucket's shortest length and its prior acceptance rate.
# They are the rates seen in greedy edits and summaries, where using them as priors gains 1 to 5%.
PRIOR_BY_MATCH_LENGTH = {1: 0.35, 2: 0.55, 3: 0.72, 4: 0.82, 6: 0.9, 10: 0.94, 18: 0.97}
BUCKET_OF = [
    max((bucket for bucket in PRIOR_BY_MATCH_LENGTH if bucket <= length), default=1) for length in range(MAX_MATCH + 1)
]


class MatchKind(NamedTuple):
    """The features of a match by which acceptance rates are kept apart."""

    bucket: int
    is_ambiguous: bool
    """Whether other occurrences went on differently."""
    is_from_history: bool
    was_forced: bool
    """Keys and punctuation make long matches, which say nothing of the values between them."""
    mode: tuple[bool, bool]
    """Whether the sequence is greedy, and whether it has a grammar."""

    @property
    def prior(self) -> float:
        """The acceptance rate to assume before any has been measured."""
        is_greedy, has_grammar = self.mode
        if has_grammar and self.is_from_history:
            return 0.97 if self.was_forced else min(0.5, PRIOR_BY_MATCH_LENGTH[self.bucket])
        prob = PRIOR_BY_MATCH_LENGTH[self.bucket]
        odds = prob / (1 - prob) * (0.25 if self.is_ambiguous else 1) * (1 if is_greedy else 0.4)
        return odds / (1 + odds)


def sampling_mode(sequence: Sequence) -> tuple[bool, bool]:
    return sequence.is_greedy, sequence.constraint is not None


class Occurrence(NamedTuple):
    """An earlier occurrence of a sequence's last `length` tokens. What followed it starts at `tokens[position]`."""

    length: int
    is_own: bool
    """False if it is in the history of earlier outputs."""
    position: int
    tokens: array[int]
    forced: bytearray


@dataclass
class LookupState:
    """What a lookup proposer keeps for each sequence."""

    index: NgramIndex
    known: int
    """How many of the sequence's tokens have been seen."""
    skip_until: int = 0
    """No lookup is made until the sequence is this long."""
    acceptance: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(prior_weight=32, window=64))
    draft_tokens: list[tuple[int, MatchKind]] = field(default_factory=list)


def build_index(tokens: array[int]) -> NgramIndex:
    index = NgramIndex(table_bits=max(12, len(tokens).bit_length()))
    index.extend(tokens)
    return index


class LookupProposer(Proposer):
    """The base of the proposers that draft from n-gram matches, and learn their acceptance rates."""

    def __init__(self, eog: frozenset[int]) -> None:
        self._eog = eog
        self._states: dict[Sequence, LookupState] = {}
        # A heavy prior: at rates near 1, one rejection or lucky streak must not halve or double the draft length.
        self._acceptance = AcceptanceRate(prior_weight=48, window=512)

    def _proposal(
        self, sequence: Sequence, state: LookupState, matches: list[Occurrence], max_tokens: int, min_prob: float
    ) -> Proposal | None:
        accept_probs, prob, state.draft_tokens = [], 1.0, []
        for token, kind in self._continuation(matches, sampling_mode(sequence)):
            prob *= self._accept_prob(sequence, state, kind)
            state.draft_tokens.append((token, kind))
            accept_probs.append(prob)
            if accept_probs[0] < min_prob:
                return None
            if prob < min_prob * MIN_TAIL_PROB_RATIO or len(accept_probs) >= max_tokens:
                break
        tokens = [token for token, _ in state.draft_tokens]
        return Proposal(tokens, accept_probs) if tokens else None

    def _accept_prob(self, sequence: Sequence, state: LookupState, kind: MatchKind) -> float:
        prior = kind.prior
        if not sequence.is_seeded:  # The rate over all sequences serves as the prior for this sequence's rate.
            prior = self._acceptance.estimate(kind, prior)
        return state.acceptance.estimate(kind, prior)

    def _continuation(self, matches: list[Occurrence], mode: tuple[bool, bool]) -> Iterator[tuple[int, MatchKind]]:
        """Yield the tokens that followed the matches. Where they disagree, longer matches outvote shorter ones."""
        # The longest first, then the sequence's own, then the latest.
        matches.sort(key=lambda match: (match.length, match.is_own, match.position), reverse=True)
        depth = 0
        while matches := [match for match in matches if match.position + depth < len(match.tokens)]:
            votes: dict[int, int] = {}
            for length, _, position, tokens, _ in matches:
                candidate = tokens[position + depth]
                votes[candidate] = votes.get(candidate, 0) + (length + depth) ** 3
            token = max(votes, key=votes.__getitem__)
            if token in self._eog or token < 0:  # Negative ids are image placeholders.
                return
            if len(votes) > 1:
                matches = [match for match in matches if match.tokens[match.position + depth] == token]
            best, is_ambiguous = matches[0], votes[token] < 0.8 * sum(votes.values())
            bucket = BUCKET_OF[min(best.length + depth, MAX_MATCH)]
            was_forced = bool(best.forced[best.position + depth])
            yield token, MatchKind(bucket, is_ambiguous, not best.is_own, was_forced, mode)
            depth += 1

    def _record_acceptance(self, sequence: Sequence, state: LookupState) -> None:
        """Compare the last proposal with the tokens that were really generated."""
        generated = sequence.tokens[state.known :]
        state.acceptance.record_draft(state.draft_tokens, generated)
        self._acceptance.record_draft(state.draft_tokens, generated)
        state.known, state.draft_tokens = len(sequence.tokens), []


def find_matches(index: NgramIndex, sequence: Sequence, *, is_own: bool) -> list[Occurrence]:
    found = index.matches(sequence.tokens[-MAX_MATCH:])
    return [Occurrence(length, is_own, position, index.tokens, index.forced) for length, position in found]
