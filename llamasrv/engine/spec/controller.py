"""Runs the proposers: collects their proposals for each step, and tells them what became of it."""

from __future__ import annotations

import logging
from collections import abc
from time import thread_time
from typing import Any

from llamasrv.engine.kv.cache import KVCache
from llamasrv.engine.sched.scheduler import Scheduler
from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.cost_model import MAX_BATCH, CostModel
from llamasrv.engine.spec.plan import Candidate, DraftPlan
from llamasrv.engine.spec.proposers.base import Chunk, Proposal, Proposer
from llamasrv.engine.spec.proposers.model import ModelProposer

logger = logging.getLogger("llamasrv.engine")

MAX_DRAFT_TOKENS = 31
MIN_ACCEPT_PROB = 0.05
# Recurrent memory without rollback undoes a draft by restoring a checkpoint, and computes the accepted tokens again.
MIN_ACCEPT_PROB_WITHOUT_ROLLBACK = 0.6


class SpeculationController:
    """Asks the free proposers first, and then any that run a model, if a step should gain more than that costs."""

    def __init__(self, proposers: abc.Sequence[Proposer]) -> None:
        self.proposers = list(proposers)
        self.models = [proposer for proposer in proposers if isinstance(proposer, ModelProposer)]
        self._free = [proposer for proposer in proposers if proposer not in self.models]

    def draft(self, chunks: abc.Sequence[Chunk], scheduler: Scheduler[Sequence], costs: CostModel) -> None:
        """Fill in the drafts of the chunks that are decoding. An error in a sequence's proposals is left in it."""
        self._keep_up()
        kv_cache, decoding, size, total, n_logits = scheduler.kv_cache, [], 0, 0, 0
        for chunk in chunks:
            total += chunk.count
            n_logits += chunk.n_logits
            if chunk.is_decoding:
                decoding.append(chunk)
                size += chunk.count
        budget = min(MAX_BATCH - size, scheduler.n_batch - total, scheduler.n_outputs - n_logits)
        if budget <= 0 or not decoding:
            return
        batch_costs = costs.table(chunks, is_seeded=scheduler.are_all_seeded)
        if total > size:
            batch_costs = batch_costs.beside_prefill(size)
        min_prob = (batch_costs.break_even_alone if len(chunks) == 1 else batch_costs.break_even)[size]
        if candidates := self._candidates(decoding, budget, max(MIN_ACCEPT_PROB, min_prob), kv_cache):
            plan = DraftPlan(candidates, size, budget, batch_costs)
            _choose(plan, chunks, kv_cache)
            if self.models and self._draft_with_model(plan, kv_cache, costs.unit_seconds or 1):
                _choose(plan, chunks, kv_cache)
            _apply([candidate for candidate in candidates if candidate.draft.tokens], total, kv_cache)

    def during_pass(self, chunks: abc.Sequence[Chunk]) -> None:
        """While a GPU computes `chunks`, let the proposers index the prompts that end in them."""
        for chunk in chunks if len(chunks) < MAX_BATCH else ():
            sequence = chunk.sequence
            if chunk.position < sequence.prompt_length and chunk.is_last and not sequence.error:
                try:
                    for proposer in self.proposers:
                        proposer.prepare(sequence)
                except Exception as error:
                    sequence.error = error

    def observe(self, chunks: abc.Sequence[Chunk]) -> None:
        """Show the proposers a batch that has been sampled."""
        for proposer in self.proposers:
            try:
                proposer.observe(chunks)
            except Exception:
                self._drop(proposer)
        self._learn(chunks)

    def record_host_time(self, seconds: float) -> None:
        """Take the time that a step without prefill spent outside its pass. Beside a CPU's pass it is negligible."""

    def forget(self, sequence: Sequence) -> None:
        for proposer in self.proposers:
            proposer.forget(sequence)

    def _keep_up(self) -> None:
        for proposer in self.models:
            try:
                proposer.keep_up()
            except Exception:
                self._drop(proposer)

    def _learn(self, chunks: abc.Sequence[Chunk]) -> None:
        for proposer in self._free:
            try:
                proposer.learn(chunks)
            except Exception:
                self._drop(proposer)

    def _candidates(self, chunks: list[Chunk], budget: int, min_prob: float, kv_cache: KVCache) -> list[Candidate]:
        """Return the chunks that may get a draft, with their free proposals."""
        candidates = []
        for chunk in chunks:
            sequence = chunk.sequence
            # The logits of the last draft token give one token more.
            max_tokens = min(MAX_DRAFT_TOKENS, budget, sequence.max_length - len(sequence.tokens) - 1)
            if kv_cache.max_rollback:
                max_tokens = min(max_tokens, kv_cache.max_rollback + 1 - chunk.count)
            is_recomputing = kv_cache.drafts_need_checkpoints and chunk.count > 1
            if max_tokens <= 0 or sequence.finish_reason or is_recomputing or not sequence.may_draft:
                continue
            proposals = self._free_proposals(sequence, max_tokens, min_prob, kv_cache)
            if not sequence.error:
                candidates.append(Candidate(chunk, max_tokens, proposals))
        return candidates

    def _free_proposals(
        self, sequence: Sequence, max_tokens: int, min_prob: float, kv_cache: KVCache
    ) -> list[Proposal]:
        proposals = []
        try:
            for proposer in self._free:
                if proposal := proposer.propose(sequence, max_tokens, min_prob):
                    proposals.append(_truncated(proposal, sequence, kv_cache))
        except Exception as error:
            sequence.error = error
        return proposals

    def _draft_with_model(self, plan: DraftPlan, kv_cache: KVCache, unit_seconds: float) -> bool:
        """Add the proposals of the model that promises most, and return whether any promised more than `plan` has."""
        offers = [(offer, proposer) for proposer in self.models if (offer := plan.with_model(proposer))]
        if not offers:
            return False
        offer, proposer = max(offers, key=lambda pair: pair[0].rate)
        if offer.rate <= plan.rate():
            return False
        plan.spent += offer.cost
        wanted = [(candidate.chunk, candidate.max_tokens) for candidate in offer.candidates]
        proposals = self._model_proposals(proposer, wanted, offer.length, offer.min_prob, unit_seconds, kv_cache)
        for candidate in offer.candidates:
            if proposal := proposals.get(candidate.chunk.sequence):
                candidate.proposals.append(proposal)
        return True

    def _model_proposals(
        self,
        proposer: ModelProposer[Any],
        wanted: list[tuple[Chunk, int]],
        length: int,
        min_prob: float,
        unit_seconds: float,
        kv_cache: KVCache,
    ) -> dict[Sequence, Proposal]:
        """Return what `ModelProposer.draft` gives for each sequence. If that fails, the proposer is dropped."""
        drafted, proposals = [], {}
        try:
            drafted = proposer.draft(wanted, length, min_prob, unit_seconds) if wanted else []
        except Exception:
            self._drop(proposer)
        for (chunk, _), proposal in zip(wanted, drafted, strict=False):
            try:
                proposals[chunk.sequence] = _truncated(proposal, chunk.sequence, kv_cache)
            except Exception as error:
                chunk.sequence.error = error
        return proposals

    def _drop(self, proposer: Proposer) -> None:
        """Go on without a proposer that failed in its work for a whole batch. No reply depends on it."""
        logger.exception("Speculative decoding goes on without %s, which failed", proposer.name)
        self.proposers = [other for other in self.proposers if other is not proposer]
        self.models = [other for other in self.models if other is not proposer]
        self._free = [other for other in self._free if other is not proposer]


def _choose(plan: DraftPlan, chunks: abc.Sequence[Chunk], kv_cache: KVCache) -> None:
    if len(chunks) == 1 and not plan.spent:
        plan.choose_alone()
    elif len(chunks) > 1 and kv_cache.max_rollback:
        plan.choose_equal(chunks, kv_cache.max_rollback + 1)
    else:
        plan.choose_shared()


def _apply(drafted: list[Candidate], size: int, kv_cache: KVCache) -> None:
    """Put the drafts into their chunks, if the KV cache has room for them beside the batch's `size` tokens."""
    if drafted and kv_cache.reserve(size + sum(len(candidate.draft.tokens) for candidate in drafted)):
        for candidate in drafted:
            if not kv_cache.drafts_need_checkpoints or kv_cache.checkpoint_for_draft(candidate.chunk.slot):
                candidate.chunk.draft = candidate.draft.tokens


def _truncated(proposal: Proposal, sequence: Sequence, kv_cache: KVCache) -> Proposal:
    """Cut a proposal where the grammar rejects it, or where restoring a checkpoint becomes too likely."""
    if sequence.constraint:
        start = thread_time()
        proposal = proposal.first(sequence.constraint.allowed(proposal.tokens))
        sequence.own_seconds += thread_time() - start
    if kv_cache.drafts_need_checkpoints:
        proposal = proposal.first(sum(prob >= MIN_ACCEPT_PROB_WITHOUT_ROLLBACK for prob in proposal.accept_probs))
    return proposal
