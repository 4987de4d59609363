"""Draft tokens from a head that reads the target's hidden states: MTP, EAGLE-3 and DFlash.

The states of each target batch are set aside, and enter the head's KV cache with its next draft. So a drafted step
needs no pass just to keep up, and none is spent on rejected tokens.

llama.cpp's graphs for heads give the first rows of a batch in place of those asked for. So in each batch, either every
token is an output or none is.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import abc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from llamasrv.engine.kv.slot import CacheSlot
from llamasrv.engine.spec.proposers.base import Chunk
from llamasrv.engine.spec.proposers.model import Draft, ModelProposer
from llamasrv.errors import CacheFullError
from llamasrv.native.context import Floats
from llamasrv.native.memory import SequenceMemory
from llamasrv.native.speculative.contexts import DraftContext, DraftInput
from llamasrv.native.speculative.heads import DEFAULT_DFLASH_BLOCK, HiddenStates, mask_token

# If a slot's backlog has more states than this, the next step computes them even if it drafts nothing.
MAX_BACKLOG = 32
# Logits for more states than this would cost more than a pass of their own, without outputs.
MAX_UNUSED_OUTPUTS = 8


class Backlog(NamedTuple):
    """The target's hidden states from position `start` on, which are not in the head's KV cache yet."""

    start: int
    states: tuple[Floats, ...] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.states)


class HeadProposer(ModelProposer[Backlog]):
    """Keeps a cell for each of the target's hidden states. After an image, it starts again."""

    _position_offset = 0
    """The position of a cell, less that of its hidden state."""

    def __init__(self, name: str, context: DraftContext, target: SequenceMemory, states: HiddenStates) -> None:
        super().__init__(name, context, target)
        self._states = states
        self._overdue: set[CacheSlot] = set()

    def observe(self, chunks: abc.Sequence[Chunk]) -> None:
        super().observe(chunks)
        for chunk in chunks:
            if not chunk.is_image:
                states = self._states.read(chunk.batch_index, chunk.batch_index + chunk.count + chunk.accepted)
                self._set_aside(chunk, states)

    def keep_up(self) -> None:
        overdue, self._overdue = self._overdue, set()
        try:
            # The last state stays, as a draft starts from it.
            self._feed([self._take(slot, keep=1) for slot in overdue if slot.seq in self._held])
        except CacheFullError:
            self._clear()

    def copy(self, source: CacheSlot, target: CacheSlot) -> None:
        super().copy(source, target)
        if source in self._overdue:
            self._overdue.add(target)

    def trim(self, slot: CacheSlot, length: int) -> None:
        backlog = self._held.get(slot.seq)
        if not length:
            self._drop(slot.seq)
        elif backlog and length < backlog.start:
            # The head's last remaining cell was computed with the next token, which may now be replaced. The target's
            # state for that cell is gone, so the cell stays stale. That can only make drafts worse, never the reply.
            self._context.remove_from(slot.seq, length + self._position_offset)
            self._held[slot.seq] = Backlog(length)
        elif backlog:
            self._held[slot.seq] = Backlog(backlog.start, backlog.states[: length - backlog.start])

    def saved_size(self, slot: CacheSlot) -> int:
        return super().saved_size(slot) + sum(state.nbytes for state in self._held.get(slot.seq, Backlog(0)).states)

    def probe(self, seq: int) -> None:
        """Run the head on the target's last batch, of one token. Raises if they do not fit together."""
        self._run([self._input(seq, 0, [0], list(self._states.read(0, 1)))])
        self._drop(seq)

    def _set_aside(self, chunk: Chunk, states: Floats) -> None:
        seq = chunk.slot.seq
        backlog = self._held.get(seq)
        if not backlog or backlog.end != chunk.position:
            self._drop(seq)
            backlog = self._first_backlog(chunk.position, states)
        self._held[seq] = Backlog(backlog.start, (*backlog.states, *states))
        if len(backlog.states) + len(states) > MAX_BACKLOG:
            self._overdue.add(chunk.slot)

    def _first_backlog(self, position: int, states: Floats) -> Backlog:
        return Backlog(position)

    def _can_draft(self, chunk: Chunk) -> bool:
        """Return whether it has the state before the chunk's one token. Tokens that a grammar forced have none yet."""
        backlog = self._held.get(chunk.slot.seq)
        return bool(backlog and backlog.states and backlog.end == chunk.position and chunk.count == 1)

    def _take(self, slot: CacheSlot, keep: int = 0) -> DraftInput:
        """Remove all but the last `keep` states from a slot's backlog, and return them as an input."""
        start, states = self._held[slot.seq]
        count = max(0, len(states) - keep)
        # The remaining states are copied, since a view would keep those of its whole chunk in memory.
        self._held[slot.seq] = Backlog(start + count, tuple(state.copy() for state in states[count:]))
        following = [max(0, token) for token in slot.tokens[start + 1 : start + 1 + count]]  # Images have negative ids.
        return self._input(slot.seq, start, following, states[:count])

    def _feed(self, inputs: abc.Iterable[DraftInput]) -> None:
        """Compute inputs that have no outputs, in as few batches as they fit."""
        batch, room = list[DraftInput](), self._context.n_batch
        for part in inputs:
            while part.size > room:
                self._run([*batch, part._replace(tokens=part.tokens[:room], states=part.states[:room])])
                part = DraftInput(part.seq, part.position + room, part.tokens[room:], part.states[room:])
                batch, room = [], self._context.n_batch
            if part.size:
                batch.append(part)
                room -= part.size
        if batch:
            self._run(batch)

    @abstractmethod
    def _input(self, seq: int, start: int, following: list[int], states: abc.Sequence[Floats]) -> DraftInput:
        """Return the input for the target's `states` from position `start`, with the token `following` each."""


class RecursiveHeadProposer(HeadProposer):
    """A head that takes a hidden state and the next token, and drafts on from its own output and state."""

    def __init__(self, name: str, context: DraftContext, target: SequenceMemory, states: HiddenStates) -> None:
        super().__init__(name, context, target, states)
        context.output_states()

    def _generate(self, drafts: list[Draft], length: int, min_prob: float) -> None:
        slots = [draft.chunk.slot for draft in drafts]
        n_states = sum(len(self._held[slot.seq].states) for slot in slots)
        if n_states > min(self._context.n_outputs, len(slots) + MAX_UNUSED_OUTPUTS):
            self._feed([self._take(slot, keep=1) for slot in slots])
        inputs = [part._replace(n_outputs=part.size) for part in map(self._take, slots)]
        self._decode(list(zip(drafts, inputs, strict=True)), min_prob, self._next_input)
        for part in inputs:
            self._context.remove_from(part.seq, part.position + part.size)

    def _next_input(self, last: DraftInput, index: int, token: int) -> DraftInput:
        return DraftInput(last.seq, last.position + last.size, [token], [self._context.state(index)], n_outputs=1)


class MtpProposer(RecursiveHeadProposer):
    """Multi-token prediction layers. Where a model has several, the first drafts every token."""

    _position_offset = 1

    def _first_backlog(self, position: int, states: Floats) -> Backlog:
        """Pair a sequence's first token with a state of zeros, as llama.cpp does."""
        return Backlog(position) if position else Backlog(-1, (np.zeros_like(states[0]),))

    def _input(self, seq: int, start: int, following: list[int], states: abc.Sequence[Floats]) -> DraftInput:
        return DraftInput(seq, start + 1, following, states)


class SharedCacheMtpProposer(MtpProposer):
    """Gemma 4's assistant, which attends to the target's KV cache and so needs only the last hidden state."""

    def copy(self, source: CacheSlot, target: CacheSlot) -> None:
        """Do nothing: the target's next pass gives the state that it needs."""

    def saved_size(self, slot: CacheSlot) -> int:
        return 0

    def save(self, slot: CacheSlot) -> Callable[[CacheSlot], None]:
        return lambda _: None

    def _set_aside(self, chunk: Chunk, states: Floats) -> None:
        self._held[chunk.slot.seq] = Backlog(chunk.position + len(states) - 1, (states[-1].copy(),))

    def _next_input(self, last: DraftInput, index: int, token: int) -> DraftInput:
        return super()._next_input(last, index, token)._replace(position=last.position)


class Eagle3Proposer(RecursiveHeadProposer):
    """EAGLE-3, whose encoder fuses the inputs of three of the target's layers into one state."""

    def _input(self, seq: int, start: int, following: list[int], states: abc.Sequence[Floats]) -> DraftInput:
        return DraftInput(seq, start, following, self._context.encode(states))


class DFlashProposer(HeadProposer):
    """DFlash, which drafts a whole block in one pass: the last token, and masks that attend to each other."""

    def __init__(self, name: str, context: DraftContext, target: SequenceMemory, states: HiddenStates) -> None:
        super().__init__(name, context, target, states)
        metadata = context.model.metadata
        self.max_tokens = min(self.max_tokens, int(metadata.get("dflash.block_size", DEFAULT_DFLASH_BLOCK)) - 1)
        self._mask = mask_token(context.model)
        if metadata.get("dflash.attention.causal") != "true":
            context.attend_both_ways()

    def cost(self, n_sequences: int, length: int) -> float:
        """Return the cost of a pass for the new hidden states, and one for the blocks."""
        return self._pass_cost * (self._relative_cost(n_sequences) + self._relative_cost(n_sequences * (1 + length)))

    def _generate(self, drafts: list[Draft], length: int, min_prob: float) -> None:
        self._feed([self._take(draft.chunk.slot) for draft in drafts])
        blocks = []
        for draft in drafts:
            chunk, count = draft.chunk, min(length, draft.max_tokens)
            tokens = [chunk.sequence.tokens[-1], *[self._mask] * count]
            blocks.append(DraftInput(chunk.slot.seq, chunk.position, tokens, n_outputs=len(tokens)))
        for draft, block, indices in zip(drafts, blocks, self._run(blocks), strict=True):
            for index in indices[1:]:
                if not self._append(draft, self._context.logits(index, copy=False)):
                    break
            self._context.remove_from(block.seq, block.position)

    def _input(self, seq: int, start: int, following: list[int], states: abc.Sequence[Floats]) -> DraftInput:
        return DraftInput(seq, start, states=states)
