"""Token recycling: draft tokens from the model's own earlier top candidates after the same last tokens.

Drafts are chains. On a CPU a pass of four tokens costs about 1.35 passes of one, which is all that a tree of three
draft tokens would gain.
"""

from __future__ import annotations

from collections import OrderedDict, abc
from collections.abc import Hashable

from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.acceptance import AcceptanceRate
from llamasrv.engine.spec.proposers.base import Chunk, Proposal, Proposer
from llamasrv.engine.spec.proposers.lookup import sampling_mode
from llamasrv.native import Context
from llamasrv.native.speculative.recycling import Predictor, Table

# These bound the memory, at 1.8 MB for each scope.
SCOPE_ENTRIES = 2**15
MAX_SCOPES = 16
# A larger batch has little room for uncertain tokens, and its step should spend no time on them.
MAX_SEQUENCES = 8


class RecyclingProposer(Proposer):
    """Keeps a table for each scope."""

    name = "recycle"

    def __init__(self, target: Context) -> None:
        self._target = target
        self._eog = target.model.vocab.eog
        self._predictor = Predictor()
        self._tables: OrderedDict[Hashable, Table] = OrderedDict()
        self._acceptance = AcceptanceRate(prior_weight=32, window=512)
        self._proposed: dict[Sequence, tuple[int, list[tuple[int, Hashable]]]] = {}
        """For each sequence, its length at its last proposal, and the tokens of that with their kinds."""
        self._is_crowded = False

    def propose(self, sequence: Sequence, max_tokens: int, min_prob: float) -> Proposal | None:
        if sequence.is_seeded or self._is_crowded or not (table := self._tables.get(sequence.scope)):
            return None
        proposal, prob, draft, mode = Proposal([], []), 1.0, [], sampling_mode(sequence)
        for token, confidence in self._predictor.predict(table, sequence.tokens, max_tokens, min_prob):
            if token in self._eog:
                break
            rate, kind = self._acceptance.calibrated(confidence, mode)
            prob *= rate
            draft.append((token, kind))
            proposal.tokens.append(token)
            proposal.accept_probs.append(prob)
        self._proposed[sequence] = len(sequence.tokens), draft
        return proposal if draft and proposal.accept_probs[0] >= min_prob else None

    def observe(self, chunks: abc.Sequence[Chunk]) -> None:
        proposed, self._proposed = self._proposed, {}
        for sequence, (length, draft) in proposed.items():
            self._acceptance.record_draft(draft, sequence.tokens[length:])
        self._is_crowded = len(chunks) > MAX_SEQUENCES

    def learn(self, chunks: abc.Sequence[Chunk]) -> None:
        for chunk in () if self._is_crowded else chunks:
            sequence = chunk.sequence
            # A grammar masks the logits in place, so its rows no longer show the model's own candidates.
            if chunk.n_logits and not (sequence.constraint or sequence.error):
                table = self._table(sequence.scope)
                for offset in range(chunk.count - 1, chunk.count + chunk.accepted):
                    table.learn(sequence.tokens, chunk.position + offset + 1, self._target, chunk.batch_index + offset)

    def forget(self, sequence: Sequence) -> None:
        self._proposed.pop(sequence, None)

    def _table(self, scope: Hashable) -> Table:
        """Return the table that learns from `scope`, making room for it if it is new."""
        if scope not in self._tables:
            if len(self._tables) == MAX_SCOPES:
                self._tables.popitem(last=False)
            self._tables[scope] = Table(SCOPE_ENTRIES)
        self._tables.move_to_end(scope)
        return self._tables[scope]
