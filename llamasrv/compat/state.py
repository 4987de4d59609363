"""What `Llama.save_state` returns."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamasrv.errors import RequestError
from llamasrv.native import Vocab

VERSION = 1


@dataclass(eq=False)
class LlamaState:
    """A context's tokens, from which any build or model can compute its KV cache. It may be pickled.

    The first three fields are also llama-cpp-python's, and its pickles get the defaults of the others.
    """

    input_ids: NDArray[np.intc]
    n_tokens: int
    seed: int | None
    seeds: random.Random | None = field(default=None, repr=False)
    """The generator of the calls' seeds, as it stood."""
    text: str | None = field(default=None, repr=False)
    """The text of the tokens, for a model with another vocabulary."""
    version: int = VERSION


def saved_tokens(state: Any, vocab: Vocab) -> list[int]:
    """Return the tokens in `vocab` of a `LlamaState`, ours or llama-cpp-python's."""
    if getattr(state, "version", VERSION) > VERSION:
        raise RequestError(f"This state has format version {state.version}; upgrade llamasrv to load it.", "state")
    try:
        tokens = [int(token) for token in state.input_ids[: state.n_tokens]]
    except (AttributeError, TypeError, ValueError):
        raise RequestError(f"load_state takes what save_state returned, not {type(state).__name__}.", "state") from None
    text = getattr(state, "text", None)
    if text is None or (max(tokens, default=0) < vocab.size and vocab.decode(tokens, special=True) == text):
        return tokens
    return vocab.encode(text, parse_special=True)
