"""One step's choice among proposals: the drafts, if any, that give the most expected tokens per unit of cost."""

from __future__ import annotations

from collections import abc
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from llamasrv.engine.spec.cost_model import BatchCosts
from llamasrv.engine.spec.draft_length import best_length_alone, best_length_batched, share_lengths
from llamasrv.engine.spec.proposers.base import Chunk, Proposal
from llamasrv.engine.spec.proposers.model import ModelProposer

NO_DRAFT = Proposal([], [])
# A sequence is left out of a drafter's batch if it already expects as much as from this many of that one's tokens.
TYPICAL_MODEL_DRAFT = 3


@dataclass(slots=True)
class Candidate:
    """A decoding chunk that may get a draft."""

    chunk: Chunk
    max_tokens: int
    proposals: list[Proposal] = field(default_factory=list)
    draft: Proposal = NO_DRAFT


class ModelPlan(NamedTuple):
    """A draft that a `ModelProposer` could make."""

    rate: float
    candidates: list[Candidate]
    length: int
    cost: float
    min_prob: float
    """The probability from which one more token pays for its drafting and its verification."""


class DraftPlan:
    """The drafts of one batch, in which decoding takes `size` tokens and drafts may take `budget` more."""

    def __init__(self, candidates: list[Candidate], size: int, budget: int, batch_costs: BatchCosts) -> None:
        self.candidates = candidates
        self.spent = 0.0
        """The cost of the drafters' passes so far."""
        self._size = size
        self._budget = budget
        self._costs = batch_costs.costs

    def rate(self) -> float:
        """Return the expected tokens per unit of cost, with the drafts chosen so far."""
        return self._rate([candidate.draft for candidate in self.candidates])

    def choose_alone(self) -> None:
        """Choose among the free proposals of a batch's only sequence."""
        [candidate] = self.candidates
        drafts = (p.first(best_length_alone(p.accept_probs, self._size, self._costs)) for p in candidate.proposals)
        useful = [draft for draft in drafts if draft.tokens]
        candidate.draft = max(useful, key=lambda draft: self._rate([draft]), default=NO_DRAFT)

    def choose_shared(self) -> None:
        """Take each sequence's best proposal, and share the budget among the likeliest of all their tokens."""
        best = list(map(self._best_proposal, self.candidates))
        drafts = [proposal.accept_probs for proposal in best]
        lengths = share_lengths(drafts, self._size, self._budget, self._costs, self.spent)
        for candidate, proposal, length in zip(self.candidates, best, lengths, strict=True):
            candidate.draft = proposal.first(length)

    def choose_equal(self, chunks: abc.Sequence[Chunk], max_size: int) -> None:
        """Bring the chunks that get drafts to one size, padding where need be. This is for recurrent memory.

        llama.cpp gives each size a micro-batch, the smallest first. Chunks that are larger than the drafted ones come
        later, and must not be several: see `SequenceMemory.roll_back`.
        """
        best = list(map(self._best_proposal, self.candidates))
        chosen, best_rate = [NO_DRAFT] * len(best), self._rate([])
        for size in range(2, max_size + 1):
            lengths = [size - candidate.chunk.count for candidate in self.candidates]
            lengths = [n if 0 < n <= c.max_tokens else 0 for n, c in zip(lengths, self.candidates, strict=True)]
            if sum(lengths) > self._budget or sum(chunk.count > size for chunk in chunks) > 1:
                continue
            drafts = [proposal.padded(length) for proposal, length in zip(best, lengths, strict=True)]
            has_extra_pass = sum(map(bool, lengths)) < len(chunks) and self._size == sum(c.count for c in chunks)
            if (rate := self._rate(drafts, has_extra_pass)) > best_rate:
                chosen, best_rate = drafts, rate
        for candidate, draft in zip(self.candidates, chosen, strict=True):
            candidate.draft = draft

    def with_model(self, proposer: ModelProposer[Any]) -> ModelPlan | None:
        """Return the best draft that `proposer` could make in place of the free ones that it should beat."""
        probs, drafting, kept = [], [], []
        for candidate in self.candidates:
            prob = proposer.accept_prob(candidate.chunk)
            if sum(prob**depth for depth in range(1, TYPICAL_MODEL_DRAFT + 1)) > sum(candidate.draft.accept_probs):
                probs.append(prob)
                drafting.append(candidate)
            else:
                kept += candidate.draft.accept_probs
        if not drafting:
            return None
        n, base = len(drafting), self._size + len(kept)
        longest = min(proposer.max_tokens, (self._budget - len(kept)) // n, max(c.max_tokens for c in drafting))
        catch_up = sum(proposer.catch_up_cost(candidate.chunk) for candidate in drafting)
        gains = accumulate(sum(prob**depth for prob in probs) for depth in range(1, longest + 1))
        best = None
        for length, gain in enumerate(gains, 1):
            cost, verified = proposer.cost(n, length), self._costs[base + n * length]
            rate = (self._size + sum(kept) + gain) / (verified + cost + catch_up + self.spent)
            if not best or rate > best.rate:
                per_token = (cost + verified - self._costs[base]) / (n * length)
                best = ModelPlan(rate, drafting, length, cost, rate * per_token)
        return best

    def _best_proposal(self, candidate: Candidate) -> Proposal:
        def rate(proposal: Proposal) -> float:
            length = best_length_batched(proposal.accept_probs, self._size, self._costs, self.spent)
            return self._rate([proposal.first(length)])

        if len(candidate.proposals) < 2:
            return candidate.proposals[0] if candidate.proposals else NO_DRAFT
        return max(candidate.proposals, key=rate)

    def _rate(self, drafts: abc.Sequence[Proposal], extra_cost: float = 0) -> float:
        expected = self._size + sum(sum(draft.accept_probs) for draft in drafts)
        return expected / (
            self._costs[self._size + sum(len(draft.tokens) for draft in drafts)] + self.spent + extra_cost
        )
