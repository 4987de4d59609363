"""A token's probability under the model itself, before any filter, penalty or grammar."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llamasrv.native import Vocab
from llamasrv.native.sampling.sampler import top_token_ids

# OpenAI's stand-in for "impossible", since JSON has no infinity.
MIN_LOGPROB = -9999.0


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token and the natural logarithm of its probability."""

    token: int
    bytes: bytes
    logprob: float | None
    """None for the first token of a prompt, which nothing predicts."""
    top: tuple[Logprob, ...] = ()
    """The likeliest tokens in this place, best first."""

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


def token_logprob(logits: NDArray[np.float32], token: int, n_top: int, vocab: Vocab) -> Logprob:
    """Return the log-softmax of `logits` at `token`, with the `n_top` most likely tokens."""
    max_logit = logits.max()
    log_sum = float(max_logit) + float(np.log(np.exp(logits - max_logit).sum()))

    def entry(token: int, top: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(token, vocab.piece(token), max(MIN_LOGPROB, float(logits[token]) - log_sum), top)

    if not n_top:
        return entry(token)
    ids = top_token_ids(logits, n_top)
    best = ids[np.argsort(-logits[ids], kind="stable")[:n_top]]
    return entry(token, tuple(map(entry, best.tolist())))
