"""Gives prompts and decoding separate forward passes, where one mixed batch would cost more than both.

llama.cpp attends within each sequence only if a batch's chunks are equally long. In any other batch every token meets
the cells of all its sequences, most of them masked. So a long chunk of a prompt pays for every stream beside it.
"""

from __future__ import annotations

from llamasrv.engine.sched.schedulable import S, ScheduledChunk
from llamasrv.native.weights import Weights

# A longer chunk counts as a prompt's. A shorter one is a sampled token and any that a grammar forced.
MAX_DECODE_TOKENS = 16
# What one more pass is taken to cost, in tokens. A GPU computes 50 to 100 in the time that it reads the weights.
# A CPU computes fewer, but skips masked cells more cheaply.
EXTRA_PASS_TOKENS = 256

Extents = list[tuple[int, int]]
"""The position and the number of tokens of each chunk."""


class PrefillSplit:
    """Chooses the chunks of each batch. It reads no clock, so seeded requests still repeat."""

    def __init__(self, max_masked_pairs: float) -> None:
        """A batch is split if that spares attention more than this many pairs of a token and a cell."""
        self._max_masked_pairs = max_masked_pairs
        self._was_prefill = False

    @classmethod
    def of(cls, model: Weights) -> PrefillSplit:
        # A token takes one multiply-add for each weight, and two for each dimension of each cell in each layer.
        return cls(EXTRA_PASS_TOKENS * model.n_params / (2 * model.n_layer * model.n_embd))

    def pays(self, prefill: Extents, decode: Extents) -> bool:
        """Return whether two passes should take less time than one."""
        return _pairs(prefill + decode) - _pairs(prefill) - _pairs(decode) > self._max_masked_pairs

    def select(self, chunks: list[ScheduledChunk[S]]) -> list[ScheduledChunk[S]]:
        """Return all of `chunks`, or else those of prompts and those of decoding by turns."""
        if prefill := [chunk for chunk in chunks if chunk.count > MAX_DECODE_TOKENS]:
            decode = [chunk for chunk in chunks if chunk.count <= MAX_DECODE_TOKENS]
            if self.pays(_extents(prefill), _extents(decode)):
                self._was_prefill = not self._was_prefill
                return prefill if self._was_prefill else decode
        self._was_prefill = False
        return chunks


def _extents(chunks: list[ScheduledChunk[S]]) -> Extents:
    return [(chunk.position, chunk.count) for chunk in chunks]


def _pairs(extents: Extents) -> int:
    """Return the pairs of a token and a cell that attention computes for a batch of unequal chunks."""
    return sum(count for _, count in extents) * sum(map(sum, extents))
