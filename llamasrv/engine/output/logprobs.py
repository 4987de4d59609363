"""A token's probability under the model itself, before any filter, penalty or grammar."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llamasrv.native import Vocab
from llamasrv.native.sampler import likeliest

# OpenAI's stand-in for "impossible", since JSON has no infinity.
FLOOR = -9999.0


@dataclass(frozen=True, slots=True)
class Logprob:
    token: int
    bytes: bytes
    logprob: float | None
    """None for the first token of a prompt, which nothing predicts."""
    top: tuple[Logprob, ...] = ()
    """The likeliest tokens in this place, best first."""

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


def score(logits: NDArray[np.float32], token: int, alternatives: int, vocab: Vocab) -> Logprob:
    peak = logits.max()
    total = float(peak) + float(np.log(np.exp(logits - peak).sum()))

    def entry(token: int, top: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(token, vocab.piece(token), max(FLOOR, float(logits[token]) - total), top)

    if not alternatives:
        return entry(token)
    ids = likeliest(logits, alternatives)
    best = ids[np.argsort(-logits[ids], kind="stable")[:alternatives]]
    return entry(token, tuple(map(entry, best.tolist())))
