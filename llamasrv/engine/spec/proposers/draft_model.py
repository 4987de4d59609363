"""Draft tokens from a draft model: a smaller one, of any vocabulary, or the target's first layers (early exit)."""

from __future__ import annotations

from array import array

from llamasrv.engine.kv.prefix_index import common_prefix
from llamasrv.engine.kv.slot import CacheSlot
from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.proposers.base import Chunk
from llamasrv.engine.spec.proposers.model import MAX_DRAFT_TOKENS, Draft, ModelProposer
from llamasrv.engine.spec.proposers.vocab_mapping import VocabMapping
from llamasrv.native.memory import SequenceMemory
from llamasrv.native.speculative.contexts import DraftContext, DraftInput

# A prefill serves all the drafts that follow. They are taken to be this many, or as many as the output has tokens.
MIN_STEPS_TO_COME = 32


class DraftModelProposer(ModelProposer["array[int]"]):
    """Computes a sequence's tokens only once it is asked to draft, so a prompt costs nothing unless drafts pay."""

    def __init__(self, name: str, context: DraftContext, target: SequenceMemory, shares_vocabulary: bool) -> None:
        super().__init__(name, context, target)
        self._target_vocab = target.model.vocab
        self._shares_vocabulary = shares_vocabulary
        self._mappings: dict[Sequence, VocabMapping] = {}

    def catch_up_cost(self, chunk: Chunk) -> float:
        sequence = chunk.sequence
        behind = max(0, len(sequence.tokens) - 1 - len(self._held.get(chunk.slot.seq, ())))
        generated, left = len(sequence.tokens) - sequence.prompt_length, sequence.max_length - len(sequence.tokens)
        return self._pass_cost * self._token_cost * behind / min(left, max(MIN_STEPS_TO_COME, generated))

    def forget(self, sequence: Sequence) -> None:
        self._mappings.pop(sequence, None)

    def trim(self, slot: CacheSlot, length: int) -> None:
        if not length:
            self._drop(slot.seq)
        elif self._shares_vocabulary:  # With another vocabulary the lengths differ, so the next draft cuts instead.
            self._cut(slot.seq, length)

    def _can_draft(self, chunk: Chunk) -> bool:
        return not chunk.sequence.spans and len(chunk.sequence.tokens) + MAX_DRAFT_TOKENS < self._context.n_ctx

    def _generate(self, drafts: list[Draft], length: int, min_prob: float) -> None:
        active, room = [], self._context.n_batch
        for draft in drafts:
            part = self._uncomputed(draft.chunk)
            if part.size > room:
                # The drafter catches up by one batch a step, so that a long prompt does not stall the streams.
                self._run([part._replace(tokens=part.tokens[:room], n_outputs=0)])
                self._held[part.seq].extend(part.tokens[:room])
                break
            if part.size:
                self._held[part.seq].extend(part.tokens)
                active.append((draft, part))
                if not (room := room - part.size):
                    break
        self._decode(active, min_prob, self._next_input)
        for draft in drafts:
            if draft.tokens and not self._shares_vocabulary:
                self._translate(draft)

    def _next_input(self, last: DraftInput, _: int, token: int) -> DraftInput:
        self._held[last.seq].append(token)
        return DraftInput(last.seq, last.position + last.size, [token], n_outputs=1)

    def _uncomputed(self, chunk: Chunk) -> DraftInput:
        """Cut the chunk's slot to where it agrees with the sequence, and return the rest of that."""
        sequence, seq = chunk.sequence, chunk.slot.seq
        held = self._held.setdefault(seq, array("i"))
        # At a sequence's first draft the slot holds another's tokens, so all of them have to be compared.
        known = len(held) if sequence in self._mappings else 0
        if sequence not in self._mappings:
            vocab = self._context.model.vocab
            self._mappings[sequence] = VocabMapping(self._target_vocab, vocab, by_text=not self._shares_vocabulary)
        mapping = self._mappings[sequence]
        valid, tokens = min(known, mapping.sync(sequence.tokens)), mapping.tokens
        valid += common_prefix(held[valid:], tokens[valid:], len(held) - valid)
        self._cut(seq, max(0, min(valid, len(tokens) - 1)))
        return DraftInput(seq, len(held), tokens[len(held) :], n_outputs=1)

    def _cut(self, seq: int, length: int) -> None:
        if length < len(held := self._held.get(seq, array("i"))):
            del held[self._context.truncate(seq, length) :]

    def _translate(self, draft: Draft) -> None:
        """Put a draft into the target's vocabulary. Each new token takes the odds of the old one at its index."""
        tokens = self._mappings[draft.chunk.sequence].to_target(draft.tokens)[: len(draft.tokens)]
        draft.tokens = tokens
        del draft.accept_probs[len(tokens) :], draft.kinds[len(tokens) :]
