"""Chooses each step's draft tokens: those, if any, that give the most expected tokens per second."""

from __future__ import annotations

from collections import Counter, abc
from time import thread_time

from llamasrv.engine.schedulable import ScheduledChunk
from llamasrv.engine.scheduler import Scheduler
from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.cost_model import MAX_BATCH, BatchCosts
from llamasrv.engine.spec.draft_length import best_length_alone, best_length_batched
from llamasrv.engine.spec.proposers.base import Proposal, Proposer
from llamasrv.native.memory import MemoryKind

Chosen = list[tuple[ScheduledChunk[Sequence], Proposal, int]]
"""For each chunk that gets a draft, the proposal and how many of its tokens to take."""

MAX_DRAFT_TOKENS = 31
MIN_ACCEPT_PROB = 0.05
# Recurrent memory undoes a rejected draft token by restoring a checkpoint, and then computes the accepted tokens again.
MIN_ACCEPT_PROB_WITHOUT_ROLLBACK = 0.6


class SpeculationController:
    """Asks every proposer, and weighs each proposal's acceptance probabilities against the cost of a larger batch."""

    def __init__(self, proposers: abc.Sequence[Proposer], kind: MemoryKind) -> None:
        self.n_params = sum(proposer.n_params for proposer in proposers)
        self._proposers = proposers
        self._needs_checkpoint = not kind.can_roll_back_a_batch
        self._unit_seconds = 1.0

    def draft(
        self,
        chunks: abc.Sequence[ScheduledChunk[Sequence]],
        scheduler: Scheduler[Sequence],
        batch_costs: BatchCosts,
        unit_seconds: float,
    ) -> None:
        """Fill in the chunks' drafts, unless the batch has a prefill. `batch_costs` are in units of `unit_seconds`.

        An error in drafting for one sequence is left in that sequence.
        """
        self._unit_seconds = unit_seconds or 1.0
        size = n_logits = 0
        for chunk in chunks:
            if chunk.position < chunk.sequence.prompt_length or not chunk.is_last:
                return
            size += chunk.count
            n_logits += chunk.n_logits
        budget = min(MAX_BATCH - size, scheduler.n_batch - size, scheduler.n_outputs - n_logits)
        if budget <= 0:
            return
        choose = self._choose_alone if len(chunks) == 1 else self._choose_batched
        chosen = choose(chunks, size, budget, batch_costs)
        if not (chosen and scheduler.kv_cache.reserve(size + sum(count for _, _, count in chosen))):
            return
        for chunk, proposal, count in chosen:
            if not self._needs_checkpoint or scheduler.kv_cache.checkpoint_for_draft(chunk.slot):
                try:
                    draft = proposal.tokens(count)
                    chunk.draft = draft[: _n_allowed(chunk.sequence, draft)]
                except Exception as error:
                    chunk.sequence.error = error

    def prepare(self, sequence: Sequence) -> None:
        """Let the proposers index a prompt while its last chunk is computed."""
        for proposer in self._proposers:
            proposer.prepare(sequence)

    def update(self, chunk: ScheduledChunk[Sequence]) -> None:
        """Let the proposers learn from a chunk that has been sampled."""
        if self._needs_checkpoint:
            chunk.slot.draft_checkpoint.clear()
        for proposer in self._proposers:
            proposer.update(chunk.sequence)

    def forget(self, sequence: Sequence) -> None:
        for proposer in self._proposers:
            proposer.forget(sequence)

    def _choose_alone(
        self, chunks: abc.Sequence[ScheduledChunk[Sequence]], size: int, budget: int, batch_costs: BatchCosts
    ) -> Chosen:
        """Choose the best proposal for a batch of one sequence."""
        chosen, best_rate = Chosen(), 0.0
        for proposal in self._proposals(chunks[0], budget, batch_costs.break_even_alone[size]):
            draft_costs = self._draft_costs(proposal)
            count = best_length_alone(proposal.accept_probs, draft_costs, size, batch_costs.costs)
            expected_tokens = size + sum(proposal.accept_probs[:count])
            rate = expected_tokens / (batch_costs.costs[size + count] + sum(draft_costs[:count]))
            if count and rate > best_rate:
                chosen, best_rate = [(chunks[0], proposal, count)], rate
        return chosen

    def _choose_batched(
        self, chunks: abc.Sequence[ScheduledChunk[Sequence]], size: int, budget: int, batch_costs: BatchCosts
    ) -> Chosen:
        """Take each sequence's best proposal, and share `budget` among the likeliest of all their tokens."""

        def rate(proposal: Proposal) -> float:
            return best_length_batched(proposal.accept_probs, self._draft_costs(proposal), size, batch_costs.costs)[1]

        proposed = [(chunk, self._proposals(chunk, budget, batch_costs.break_even[size])) for chunk in chunks]
        best = [
            (chunk, max(proposals, key=rate) if len(proposals) > 1 else proposals[0])
            for chunk, proposals in proposed
            if proposals
        ]
        # Probabilities fall along each draft, so the likeliest tokens overall are a prefix of each.
        ranked = sorted(
            (-prob, depth, index, draft_cost)
            for index, (_, proposal) in enumerate(best)
            for depth, (prob, draft_cost) in enumerate(
                zip(proposal.accept_probs, self._draft_costs(proposal), strict=True)
            )
        )[:budget]
        accept_probs = [-negated for negated, _, _, _ in ranked]
        draft_costs = [draft_cost for _, _, _, draft_cost in ranked]
        count, _ = best_length_batched(accept_probs, draft_costs, size, batch_costs.costs)
        lengths = Counter(index for _, _, index, _ in ranked[:count])
        return [(*best[index], length) for index, length in lengths.items()]

    def _proposals(self, chunk: ScheduledChunk[Sequence], budget: int, min_prob: float) -> list[Proposal]:
        sequence, proposals = chunk.sequence, []
        # The logits of the last draft token give one token more.
        max_tokens = min(MAX_DRAFT_TOKENS, budget, sequence.max_length - len(sequence.tokens) - 1)
        if max_tokens <= 0 or sequence.finish_reason or not sequence.may_draft:
            return []
        if self._needs_checkpoint and chunk.count > 1:
            return []
        # Reading this clock is a system call, and only a grammar can make a proposal slow.
        start = thread_time() if sequence.constraint else None
        try:
            for proposer in self._proposers:
                if proposal := proposer.propose(sequence, max_tokens, max(MIN_ACCEPT_PROB, min_prob)):
                    proposals.append(self._truncated(proposal, sequence))
        except Exception as error:
            sequence.error, proposals = error, []
        if start is not None:
            sequence.own_seconds += thread_time() - start
        return proposals

    def _truncated(self, proposal: Proposal, sequence: Sequence) -> Proposal:
        """Cut a proposal where the grammar rejects it, if it is free to look, or where a rollback is too likely."""
        accept_probs = proposal.accept_probs
        if sequence.constraint and not proposal.seconds_per_token:
            accept_probs = accept_probs[: sequence.constraint.allowed(proposal.tokens(len(accept_probs)))]
        if self._needs_checkpoint:
            accept_probs = [prob for prob in accept_probs if prob >= MIN_ACCEPT_PROB_WITHOUT_ROLLBACK]
        return proposal._replace(accept_probs=accept_probs)

    def _draft_costs(self, proposal: Proposal) -> list[float]:
        """Return the cost of producing each draft token, in the units of `BatchCosts`."""
        draft_costs = [proposal.seconds_per_token / self._unit_seconds] * len(proposal.accept_probs)
        if draft_costs:
            draft_costs[0] += proposal.seconds_to_start / self._unit_seconds
        return draft_costs


def _n_allowed(sequence: Sequence, draft: list[int]) -> int:
    """Return how many leading tokens of `draft` the sequence's grammar allows."""
    if not sequence.constraint:
        return len(draft)
    start = thread_time()
    count = sequence.constraint.allowed(draft)
    sequence.own_seconds += thread_time() - start
    return count
