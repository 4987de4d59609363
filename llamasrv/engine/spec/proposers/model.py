"""The base of the proposers that run a model: their cost, their choice of tokens, and their KV cache."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Generic, TypeVar

from llamasrv.engine.kv.slot import CacheSlot
from llamasrv.engine.spec.acceptance import AcceptanceRate
from llamasrv.engine.spec.proposers.base import Chunk, Proposal, Proposer
from llamasrv.errors import CacheFullError
from llamasrv.native.context import Floats
from llamasrv.native.memory import SequenceMemory
from llamasrv.native.sampling.sampler import gumbel_noise, top_token_ids
from llamasrv.native.speculative.contexts import DraftContext, DraftInput

MAX_DRAFT_TOKENS = 15
PRIOR_ACCEPTANCE_RATE = 0.75
# The cost of a drafter's pass before it has been timed, in passes of the target. It is low, so that each gets tried.
PRIOR_PASS_COST = 0.1
# Each further token adds this share to the cost of a drafter's pass.
CPU_TOKEN_COST, GPU_TOKEN_COST = 0.08, 0.02
COST_LEARNING_RATE = 0.1
# While a drafter is not used, its cost drifts back to the prior at this rate, so that it is tried again.
COST_DECAY = 0.002
N_CANDIDATES = 8
# A drafter knows the target's logits only roughly, so it does best with less than all of the noise. For SmolLM2-135M
# and 1.7B at a temperature of 0.8, acceptance is 0.59 with none, 0.64 with this share and 0.63 with all.
NOISE_SHARE = 0.75

Held = TypeVar("Held")


@dataclass
class Draft:
    """One sequence's draft, as it grows."""

    chunk: Chunk
    max_tokens: int
    noise_key: int | None = None
    tokens: list[int] = field(default_factory=list)
    accept_probs: list[float] = field(default_factory=list)
    kinds: list[Hashable] = field(default_factory=list)


class ModelProposer(Proposer, ABC, Generic[Held]):
    """Drafts for all the sequences of a batch together. Costs are in passes of one token of the target.

    Its KV cache follows the target's, slot for slot. `Held` is its record of what it holds for one slot.
    """

    max_tokens = MAX_DRAFT_TOKENS
    _shares_vocabulary = True

    def __init__(self, name: str, context: DraftContext, target: SequenceMemory) -> None:
        self.name = name
        self.n_params = 0 if context.model is target.model else context.model.n_params
        self._context = context
        self._memory = SequenceMemory(context)
        self._n_vocab = target.model.vocab.size
        self._eog = context.model.vocab.eog
        self._held: dict[int, Held] = {}
        self._acceptance = AcceptanceRate(prior_weight=8, window=256)
        self._calibration = AcceptanceRate(prior_weight=8, window=256)
        self._pass_cost = PRIOR_PASS_COST
        self._token_cost = GPU_TOKEN_COST if context.is_on_gpu else CPU_TOKEN_COST
        self._n_timed = 0
        self._work = 0.0
        """The passes of the present `draft`, each weighted by its size."""
        self._drafted: list[tuple[Draft, int]] = []
        """The drafts of this step, each with the length of its sequence."""

    def accept_prob(self, chunk: Chunk) -> float:
        """Return the probability that each of its tokens for `chunk` is accepted; 0 if it cannot draft for that."""
        # Seeded sequences get none: the drafter's logits, and so the target's batches, depend on what it has cached.
        if chunk.sequence.is_seeded or not self._can_draft(chunk):
            return 0
        return self._acceptance.estimate(chunk.sequence.is_greedy, PRIOR_ACCEPTANCE_RATE)

    def cost(self, n_sequences: int, length: int) -> float:
        """Return the cost of drafting `length` tokens for each of `n_sequences`."""
        return self._pass_cost * length * self._relative_cost(n_sequences)

    def catch_up_cost(self, chunk: Chunk) -> float:
        """Return the share that this step bears of computing what its cache lacks for `chunk`."""
        return 0

    def draft(
        self, wanted: abc.Sequence[tuple[Chunk, int]], length: int, min_prob: float, unit_seconds: float
    ) -> list[Proposal]:
        """Draft for each chunk, up to its number of tokens. The plan was for about `length` of them.

        A draft ends when its next token is expected to be less likely than `min_prob`.
        """
        start, self._work = perf_counter(), 0
        drafts = [Draft(chunk, min(count, self.max_tokens), self._noise_key(chunk)) for chunk, count in wanted]
        try:
            self._generate(drafts, length, min_prob)
        except CacheFullError:
            self._clear()
            return []
        if self._work:
            self._record_cost((perf_counter() - start) / unit_seconds / self._work)
        self._drafted = [(draft, len(draft.chunk.sequence.tokens)) for draft in drafts]
        return [Proposal(draft.tokens, draft.accept_probs) for draft in drafts]

    def keep_up(self) -> None:
        """Do the work that each step needs, whether or not it drafts."""

    def observe(self, chunks: abc.Sequence[Chunk]) -> None:
        drafted, self._drafted = self._drafted, []
        if not drafted:
            self._acceptance.decay(chunks[0].sequence.is_greedy)
            self._pass_cost -= COST_DECAY * max(0, self._pass_cost - PRIOR_PASS_COST)
        for draft, length in drafted:
            sequence = draft.chunk.sequence
            generated = sequence.tokens[length:]
            self._calibration.record_draft(zip(draft.tokens, draft.kinds, strict=True), generated)
            self._acceptance.record_draft(((token, sequence.is_greedy) for token in draft.tokens), generated)

    def copy(self, source: CacheSlot, target: CacheSlot) -> None:
        if source.seq in self._held:
            self._memory.copy(source.seq, target.seq)
            self._held[target.seq] = copy.copy(self._held[source.seq])

    @abstractmethod
    def trim(self, slot: CacheSlot, length: int) -> None: ...

    def saved_size(self, slot: CacheSlot) -> int:
        return self._memory.state_size(slot.seq) if slot.seq in self._held else 0

    def save(self, slot: CacheSlot) -> Callable[[CacheSlot], None]:
        if slot.seq not in self._held:
            return lambda _: None
        held, state = copy.copy(self._held[slot.seq]), self._memory.read_state(slot.seq)

        def restore(slot: CacheSlot) -> None:
            if self._memory.write_state(slot.seq, state):
                self._held[slot.seq] = copy.copy(held)

        return restore

    @abstractmethod
    def _can_draft(self, chunk: Chunk) -> bool: ...

    @abstractmethod
    def _generate(self, drafts: list[Draft], length: int, min_prob: float) -> None:
        """Fill in the drafts, with `_append`."""

    def _decode(
        self,
        active: list[tuple[Draft, DraftInput]],
        min_prob: float,
        next_input: Callable[[DraftInput, int, int], DraftInput],
    ) -> None:
        """Draft a token a pass, from each draft's first input. `next_input` gets the last one, its output and token."""
        while active:
            outputs, continuing = self._run([part for _, part in active]), []
            for (draft, part), (*_, index) in zip(active, outputs, strict=True):
                if self._append(draft, self._context.logits(index, copy=False)):
                    next_prob = self._acceptance.estimate(draft.chunk.sequence.is_greedy, PRIOR_ACCEPTANCE_RATE)
                    if draft.accept_probs[-1] * next_prob >= min_prob:
                        continuing.append((draft, next_input(part, index, draft.tokens[-1])))
            active = continuing

    def _append(self, draft: Draft, logits: Floats) -> bool:
        """Add the token that the target is likeliest to draw, and return whether the draft may grow further."""
        candidates = top_token_ids(logits[: self._n_vocab] if self._shares_vocabulary else logits, N_CANDIDATES)
        if len(candidates) > N_CANDIDATES:
            candidates = candidates[logits[candidates].argsort()[-N_CANDIDATES:]]
        tokens, scores = candidates.tolist(), logits[candidates].tolist()
        if draft.noise_key is not None:
            key, temperature = draft.noise_key + len(draft.tokens), draft.chunk.sequence.request.sampler.temperature
            noise = [NOISE_SHARE * gumbel_noise(key, token) for token in tokens]
            scores = [score / temperature + added for score, added in zip(scores, noise, strict=True)]
        best, token = max(zip(scores, tokens, strict=True), default=(math.nan, 0))
        # After the end of the text there is no further token to gain.
        if token in self._eog or not math.isfinite(best):
            return False
        confidence = 1 / sum(math.exp(score - best) for score in scores)
        prob, kind = self._calibration.calibrated(confidence, (draft.chunk.sequence.is_greedy, draft.noise_key is None))
        draft.accept_probs.append(prob * (draft.accept_probs[-1] if draft.tokens else 1))
        draft.tokens.append(token)
        draft.kinds.append(kind)
        return len(draft.tokens) < draft.max_tokens

    def _run(self, inputs: abc.Sequence[DraftInput]) -> list[range]:
        self._work += self._relative_cost(sum(part.size for part in inputs))
        return self._context.run(inputs)

    def _drop(self, seq: int) -> None:
        self._context.remove_from(seq, 0)
        self._held.pop(seq, None)

    def _clear(self) -> None:
        """Empty its KV cache, which may be smaller than the target's."""
        for seq in range(self._context.n_seq):
            self._drop(seq)

    def _noise_key(self, chunk: Chunk) -> int | None:
        sequence = chunk.sequence
        return sequence.sampler().share_noise() if sequence.is_plain and self._shares_vocabulary else None

    def _relative_cost(self, n_tokens: int) -> float:
        return 1 + self._token_cost * (n_tokens - 1)

    def _record_cost(self, pass_cost: float) -> None:
        self._n_timed += 1
        # The first pass pages the weights in. Later ones are clipped, as one that was interrupted says little.
        if self._n_timed > 1:
            rate = max(COST_LEARNING_RATE, 1 / (self._n_timed - 1))
            self._pass_cost += rate * (min(pass_cost, 2 * self._pass_cost) - self._pass_cost)
