"""The tables of `recycling.c`, which keep a model's earlier top candidates by the tokens that preceded them."""

from __future__ import annotations

import ctypes
from array import array
from ctypes import c_float, c_int32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from llamasrv.native import raw
from llamasrv.native.context import Context
from llamasrv.native.runtime.compiler import Program
from llamasrv.native.sampling.parallel_sampler import TOP_LOGITS

PROGRAM = Program(Path(__file__).with_name("recycling.c"), [TOP_LOGITS])
ENTRY_BYTES = 56
MAX_ORDER = 3
MAX_DRAFT_TOKENS = 8


@cache
def functions() -> tuple[Any, Any]:
    """Return `learn` and `predict`, which keep the GIL. Raises `LibraryError` if they cannot be built."""
    with PROGRAM.built() as path:
        library = ctypes.CDLL(str(path))
    learn = ctypes.PYFUNCTYPE(None, c_void_p, c_void_p, c_int32, c_void_p, c_int32)
    predict = ctypes.PYFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p, c_int32, c_float)
    return learn(("learn", library)), predict(("predict", library))


class Table:
    """A hash table of fixed size, in which rare contexts give way to new ones."""

    def __init__(self, n_entries: int) -> None:
        self.data = np.zeros(n_entries * ENTRY_BYTES, np.uint8)
        self._as_parameter_ = (c_uint64 * 2)(self.data.ctypes.data, n_entries)
        self._learn, _ = functions()

    def learn(self, tokens: array[int], length: int, context: Context, index: int) -> None:
        """Learn the row at `index` of the context's last batch, which has the logits after `tokens[:length]`."""
        length = min(length, len(tokens))
        end = tokens.buffer_info()[0] + tokens.itemsize * length
        self._learn(self, end, length, raw.llama_get_logits_ith(context._handle, index), context.model.vocab.size)


class Predictor:
    """Reads chains of likely tokens from tables. Only one thread may use it."""

    def __init__(self) -> None:
        _, self._predict = functions()
        self._tokens = (c_int32 * (MAX_ORDER + MAX_DRAFT_TOKENS))()
        self._probs = (c_float * MAX_DRAFT_TOKENS)()

    def predict(self, table: Table, tokens: array[int], max_tokens: int, min_prob: float) -> list[tuple[int, float]]:
        """Return the likeliest tokens to follow `tokens`, each with its probability, until their product is too low."""
        self._tokens[:MAX_ORDER] = [*[-1] * (MAX_ORDER - len(tokens)), *tokens[-MAX_ORDER:]]
        count = self._predict(table, self._tokens, self._probs, min(max_tokens, MAX_DRAFT_TOKENS), min_prob)
        return list(zip(self._tokens[MAX_ORDER : MAX_ORDER + count], self._probs[:count], strict=True))
