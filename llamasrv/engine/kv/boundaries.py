"""Where a prompt gets checkpoints: at message boundaries, which is where a later prompt is likely to part from it.

Every chat template frames its messages with control tokens, so the prompt's own tokens show them.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence

import numpy as np

# Control tokens this close belong to one boundary, as the end of a message and the header of the next do.
MAX_HEADER_TOKENS = 12
# A chat's next prompt repeats this one but for the generation prompt at its end, so a checkpoint goes before that.
GENERATION_PROMPT_TOKENS = 8
MAX_GENERATION_PROMPT_TOKENS = 48
# A checkpoint ends a chunk, which can cost a forward pass. It has to save several times as much.
MIN_CHECKPOINT_GAP = 128


class BoundaryFinder:
    """Finds the message boundaries in the prompts of one vocabulary."""

    def __init__(self, control_tokens: Iterable[int]) -> None:
        self._control_tokens = np.fromiter(control_tokens, np.int32)

    def find(self, tokens: array[int], length: int) -> list[int]:
        """Return the position of the first control token of each boundary in `tokens[:length]`."""
        positions = np.flatnonzero(np.isin(np.frombuffer(tokens, np.int32, length), self._control_tokens))
        is_first = np.diff(positions, prepend=-MAX_HEADER_TOKENS - 1) > MAX_HEADER_TOKENS
        return list(map(int, positions[is_first]))


def first_boundary(boundaries: Sequence[int]) -> int:
    """Return the first boundary that is worth a checkpoint, or 0. It is usually the end of the system prompt."""
    return next((at for at in boundaries if at >= MIN_CHECKPOINT_GAP), 0)


def before_generation_prompt(boundaries: Sequence[int], length: int) -> int:
    """Return the place for the last checkpoint of a prompt of `length` tokens."""
    is_near_end = boundaries and boundaries[-1] >= length - MAX_GENERATION_PROMPT_TOKENS
    return min(boundaries[-1] if is_near_end else length, length - GENERATION_PROMPT_TOKENS)


def spaced_boundaries(boundaries: Sequence[int], start: int, end: int) -> list[int]:
    """Return some of the boundaries between checkpoints at `start` and `end`.

    Each is at least twice as far from `end` as the one after it, so their number grows with the length's logarithm.
    """
    chosen, min_distance = [], MIN_CHECKPOINT_GAP
    for at in reversed(boundaries):
        if at >= start + MIN_CHECKPOINT_GAP and end - at >= min_distance:
            chosen.append(at)
            min_distance = 2 * (end - at)
    return chosen
