"""Draft tokens from a draft model: a smaller one, of any vocabulary, or the target's first layers (early exit)."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

from llamasrv.engine.kv.prefix_index import common_prefix
from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.acceptance import AcceptanceRate
from llamasrv.engine.spec.proposers.base import Proposal
from llamasrv.engine.spec.proposers.vocab_mapping import VocabMapping, same_tokens
from llamasrv.errors import CacheFullError, ContextOverflowError
from llamasrv.native import Context, Slot, Vocab, internals

PRIOR_ACCEPTANCE_RATE = 0.75
MAX_DRAFT_TOKENS = 15
# The draft model's prefill serves all the drafts that follow, so its cost is spread over this many.
PREFILL_AMORTIZATION = 16
# A token in a batch costs about this much of a token alone.
BATCHED_TOKEN_COST = 0.25


@dataclass
class _DraftSlot:
    """A slot of the draft model's context. It outlives its sequence, so that a chat's next prompt finds its prefix."""

    slot: Slot
    mapping: VocabMapping | None = None
    scope: Hashable = None
    valid: int = 0
    """The leading tokens of `slot` that are known to equal the mapping's."""
    drafted_at: int = 0
    draft_tokens: list[int] = field(default_factory=list)


class DraftModelProposer:
    """Decodes greedily with the draft model, one sequence at a time."""

    def __init__(self, context: Context, target: Vocab) -> None:
        self.n_params = context.model.n_params
        self._context = context
        self._target = target
        self._by_text = not same_tokens(target, context.model.vocab)
        self._free = [_DraftSlot(context.slot()) for _ in range(context.n_seq)]
        self._assigned: dict[Sequence, _DraftSlot] = {}
        self._acceptance = AcceptanceRate(prior_weight=8, window=64)
        self._seconds_per_token = 0.0

    def prepare(self, sequence: Sequence) -> None:
        """Do nothing: the draft model would compete with the pass, and may never be asked."""

    def propose(self, sequence: Sequence, max_tokens: int, min_prob: float) -> Proposal | None:
        state = self._assigned.get(sequence)
        # What the draft model's cache holds changes its logits, and so its drafts and the target's batches.
        if sequence.deterministic or not (state or self._free):
            return None
        if sequence.spans or len(sequence.tokens) + MAX_DRAFT_TOKENS >= self._context.n_ctx:
            return None
        prob = self._acceptance.estimate(sequence.is_greedy, PRIOR_ACCEPTANCE_RATE)
        behind = len(sequence.tokens) - (state.mapping.n_consumed if state and state.mapping else 0)
        return Proposal(
            [prob**depth for depth in range(1, min(max_tokens, MAX_DRAFT_TOKENS) + 1)],
            partial(self._draft, sequence),
            self._seconds_per_token or 1e-9,  # Never 0, which would tell the controller that the tokens are free.
            self._seconds_per_token * BATCHED_TOKEN_COST * behind / PREFILL_AMORTIZATION,
        )

    def update(self, sequence: Sequence) -> None:
        state = self._assigned.get(sequence)
        if not (state and state.draft_tokens):
            self._acceptance.decay(sequence.is_greedy)
            return
        for token, draft_token in zip(sequence.tokens[state.drafted_at :], state.draft_tokens, strict=False):
            self._acceptance.record(sequence.is_greedy, token == draft_token)
            if token != draft_token:
                break
        state.draft_tokens = []

    def forget(self, sequence: Sequence) -> None:
        if state := self._assigned.pop(sequence, None):
            self._free.append(state)

    def _draft(self, sequence: Sequence, count: int) -> list[int]:
        state = self._assigned.get(sequence) or self._assign_slot(sequence)
        if not (state and state.mapping):
            return []
        try:
            draft_tokens = self._generate(state, state.mapping, sequence, count)
        except (CacheFullError, ContextOverflowError):
            for other in (*self._free, state):
                other.slot.truncate(0)
                other.valid = 0
            return []
        state.drafted_at, state.draft_tokens = len(sequence.tokens), state.mapping.to_target(draft_tokens)[:count]
        return state.draft_tokens

    def _assign_slot(self, sequence: Sequence) -> _DraftSlot | None:
        """Give `sequence` the free slot with the longest matching prefix."""
        if not self._free:
            return None
        mapping = VocabMapping(self._target, self._context.model.vocab, by_text=self._by_text)
        mapping.sync(sequence.tokens)

        def reusable(state: _DraftSlot) -> int:
            known = state.mapping if state.scope == sequence.scope else None
            return common_prefix(known.tokens, mapping.tokens, state.valid) if known else 0

        state = self._assigned[sequence] = max(self._free, key=reusable)
        self._free = [other for other in self._free if other is not state]
        state.valid = reusable(state)
        state.mapping, state.scope, state.draft_tokens = mapping, sequence.scope, []
        return state

    def _generate(self, state: _DraftSlot, mapping: VocabMapping, sequence: Sequence, count: int) -> list[int]:
        """Bring the slot up to date with `sequence`, and return `count` tokens in the draft model's vocabulary."""
        slot, valid = state.slot, min(state.valid, mapping.sync(sequence.tokens))
        tokens = mapping.tokens
        if not tokens:
            return []
        computed = internals.tokens_view(slot)
        while valid < min(len(computed), len(tokens)) and computed[valid] == tokens[valid]:
            valid += 1
        slot.truncate(min(valid, len(tokens) - 1))
        state.valid = len(tokens)
        draft_tokens, pending = [], tokens[len(slot) :].tolist()
        for _ in range(count):
            start = perf_counter()
            draft_tokens.append(int(slot.eval(pending, copy=False).argmax()))
            seconds = (perf_counter() - start) / (1 + BATCHED_TOKEN_COST * (len(pending) - 1))
            # A moving average, which starts at the first timing.
            self._seconds_per_token += (seconds - self._seconds_per_token) * (0.2 if self._seconds_per_token else 1)
            pending = draft_tokens[-1:]
        return draft_tokens
