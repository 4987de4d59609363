"""Round-robin among groups of sequences that cannot share a batch.

A batch has one LoRA adapter and scale, and an image's tile has a batch to itself.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from llamasrv.engine.sched.schedulable import S

# A group runs this many steps in a row: a change of adapter makes llama.cpp plan its buffers again, and encoding a
# tile takes as long as many tokens.
STEPS_PER_GROUP = 16
_IMAGES = object()


class BatchGroups:
    """Groups sequences by LoRA adapter, with one more group for those whose next token is part of an image."""

    def __init__(self) -> None:
        self._group: Hashable = None
        self._steps_left = 0
        self._clock = 0

    def select(self, running: Sequence[S]) -> list[S]:
        """Return the sequences of the next batch. The group of the one that has waited longest runs next."""
        self._clock += 1
        groups = {sequence: _IMAGES if sequence.is_at_image else sequence.adapter for sequence in running}
        for sequence in running:
            sequence.last_scheduled = sequence.last_scheduled or self._clock
        if not (self._steps_left and self._group in groups.values()):
            self._group = groups[min(running, key=lambda sequence: sequence.last_scheduled)]
            self._steps_left = 1 if self._group is _IMAGES else STEPS_PER_GROUP
        self._steps_left -= 1
        sequences = [sequence for sequence in running if groups[sequence] == self._group]
        for sequence in sequences:
            sequence.last_scheduled = self._clock + 1
        return sequences[:1] if self._group is _IMAGES else sequences
