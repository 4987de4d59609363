"""Decodes diffusion models, which fill in masked tokens block by block and have no KV cache.

Each forward pass computes a whole sequence: the prompt, the settled blocks, and masks for what is to come. A pass is
therefore already a large batch, and sequences take turns.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

import numpy as np

from llamasrv.engine.output.sender import Sender
from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.controller import SpeculationController
from llamasrv.engine.stats import EngineStats, Step, Work
from llamasrv.native import Batch, Context
from llamasrv.native.lora import Adapter, use_adapter
from llamasrv.native.speculative.heads import mask_token

# The most masks in a pass, and so the largest block. A longer reply gets more as its blocks are settled.
MAX_MASKS = 256


class Schedule(NamedTuple):
    """How the tokens of a block are unmasked."""

    block_size: int
    steps: int
    """The most forward passes for a block. Each unmasks its share of the tokens, the most confident first."""
    threshold: float | None
    """Tokens with at least this probability are unmasked too."""


@dataclass
class _Block:
    """The block that a sequence is filling in, which follows its tokens."""

    tokens: list[int] = field(default_factory=list)
    steps_left: int = 0


class DiffusionStepper:
    """Takes the place of `Stepper`, with the same public methods, for Dream, LLaDA, LLaDA-MoE and RND1."""

    speculation: SpeculationController | None = None

    def __init__(self, context: Context, n_seq: int, schedule: Schedule) -> None:
        self.context = context
        self.n_seq = n_seq
        self.running: deque[Sequence] = deque()
        self._waiting: deque[Sequence] = deque()
        self._schedule = schedule
        self._blocks: dict[Sequence, _Block] = {}
        self._mask = mask_token(context.model)
        # Models that began as causal ones predict each token from the position before it.
        self._shift = int(context.model.metadata.get("diffusion.shift_logits", "true") == "true")
        self._batch = Batch(context)
        self._adapter: Adapter | None = None
        self._sender = Sender(self.remove)

    @property
    def is_idle(self) -> bool:
        return not (self.running or self._waiting)

    def warm_up(self) -> None:
        self._batch.add([self._mask] * 2, seq=0, position=0)
        self.context.decode(self._batch)
        self.context.model.vocab.build_tables()

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)
        if sequence.finish_reason:  # It may have no tokens to generate.
            self._sender.send(sequence)

    def remove(self, sequence: Sequence, *, is_damaged: bool = False) -> None:
        for queue in (self.running, self._waiting):
            if sequence in queue:
                queue.remove(sequence)
        self._blocks.pop(sequence, None)
        sequence.release()

    def work_while_idle(self) -> bool:
        """It has no cache to tend."""
        return False

    def close(self, *, saves: bool) -> None:
        """It has nothing to save."""

    def stats(self) -> EngineStats:
        return EngineStats(len(self.running), len(self._waiting), len(self.running), 0, 0, 0)

    def step(self, start: float) -> Step | None:
        while self._waiting and len(self.running) < self.n_seq:
            self.running.append(sequence := self._waiting.popleft())
            sequence.stats.admitted = start
            sequence.report_usage()
        sequence = self.running[0]
        self.running.rotate(-1)
        try:
            return self._step(sequence, start)
        except Exception as error:
            self._sender.fail(sequence, error)
            return None

    def _step(self, sequence: Sequence, start: float) -> Step:
        admitted = perf_counter()
        n_masks = min(MAX_MASKS, sequence.max_length - len(sequence.tokens))
        if sequence not in self._blocks:
            self._blocks[sequence] = _Block(
                [self._mask] * min(self._schedule.block_size, n_masks), self._schedule.steps
            )
        block = self._blocks[sequence]
        rows = self._fill_batch(sequence, block, n_masks)
        planned = perf_counter()
        if sequence.request.adapter != self._adapter:
            self._adapter = sequence.request.adapter
            use_adapter(self.context, self._adapter)
        self.context.decode(self._batch)
        decoded = perf_counter()
        sequence.stats.passes += 1
        self._unmask(sequence, block, rows)
        sampled = perf_counter()
        if self._is_settled(block):
            del self._blocks[sequence]
            for token in block.tokens:
                if not sequence.finish_reason:
                    sequence.append(token)
            self._sender.send(sequence)
        work = Work(sequence.id, 0, len(self._batch), 0, 0, sequence.count_new_tokens(), False, sequence.stats.arrived)
        phases = admitted - start, planned - admitted, 0, decoded - planned, sampled - decoded, perf_counter() - sampled
        return Step(start, *phases, 0, (work,), len(self._waiting), 0)

    def _fill_batch(self, sequence: Sequence, block: _Block, n_masks: int) -> range:
        """Put the whole sequence into the batch, and return the index of the logits for each token of the block."""
        tokens = [*sequence.tokens, *block.tokens, *[self._mask] * (n_masks - len(block.tokens))]
        end = len(sequence.tokens) + len(block.tokens) - self._shift
        self._batch.clear()
        rows = self._batch.add(tokens[:end], seq=0, position=0, outputs=len(block.tokens))
        self._batch.add(tokens[end:], seq=0, position=end, outputs=0)
        return rows

    def _unmask(self, sequence: Sequence, block: _Block, rows: range) -> None:
        """Sample every masked token of the block, and keep the most confident."""
        sampled = []
        for index, row in enumerate(rows):
            if block.tokens[index] == self._mask:
                logits = self.context.logits(row)
                logits[self._mask] = -math.inf
                token = sequence.sampler().sample(logits)
                prob = math.exp(logits[token] - (highest := logits.max())) / np.exp(logits - highest).sum()
                sampled.append((float(prob), index, token))
        sampled.sort(key=lambda entry: -entry[0])
        count = math.ceil(len(sampled) / block.steps_left)
        if self._schedule.threshold is not None:
            count = max(count, sum(prob >= self._schedule.threshold for prob, _, _ in sampled))
        for _, index, token in sampled[:count]:
            block.tokens[index] = token
        block.steps_left -= 1

    def _is_settled(self, block: _Block) -> bool:
        """Return whether no mask is left before the end of the block, or of the text."""
        eog = self.context.model.vocab.eog
        return next((token != self._mask for token in block.tokens if token == self._mask or token in eog), True)
