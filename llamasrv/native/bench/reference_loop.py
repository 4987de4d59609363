"""Calls `loop.c`, the native loop that llamasrv is measured against."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_float, c_int32, c_void_p
from pathlib import Path

from llamasrv.errors import DecodeError, LibraryError
from llamasrv.native import _threads, raw
from llamasrv.native._compiler import Program
from llamasrv.native.context import Context
from llamasrv.native.sampler import Sampler

PROGRAM = Program(Path(__file__).with_name("loop.c"))
# In the order of `struct functions`.
FUNCTIONS = ("batch_get_one", "decode", "get_logits_ith", "sampler_sample", "token_to_piece")


class Loop:
    """Runs on sequence 0 of `context`, which it empties first."""

    def __init__(self, compiled: Path, context: Context) -> None:
        try:
            self._generate = ctypes.CDLL(str(compiled)).generate
        except OSError as error:
            raise LibraryError(f"Cannot load the native loop: {error}. Delete {compiled} to rebuild it.") from None
        self._generate.argtypes = [*[c_void_p] * 5, c_int32, c_int32, c_int32, c_float, c_int32, *[c_void_p] * 3]
        addresses = [ctypes.cast(getattr(raw, f"llama_{name}"), c_void_p) for name in FUNCTIONS]
        self._functions = (c_void_p * len(addresses))(*addresses)
        self._context = context
        self.forward = c_double()
        """The seconds spent in forward passes so far."""

    def generate(
        self, prompt: Sequence[int], count: int, sampler: Sampler, favoured: int, bias: float
    ) -> tuple[list[int], list[float]]:
        """`count` tokens, drawn with `bias` added to one's logit, and the seconds from the start until each."""
        context, vocab = self._context, self._context.model.vocab
        *prompt, favoured = vocab.check([*prompt, favoured])
        if not prompt:
            raise DecodeError("The native loop needs a prompt.")
        tokens, reply, seconds = (c_int32 * len(prompt))(*prompt), (c_int32 * count)(), (c_double * count)()
        _threads.claim_team()
        with context._lock:
            context.clear()
            objects = self._functions, context._handle, vocab._handle, sampler._handle
            status = self._generate(
                *objects,
                tokens,
                len(tokens),
                context.n_batch,
                favoured,
                bias,
                count,
                reply,
                seconds,
                ctypes.byref(self.forward),
            )
        if status:
            raise DecodeError(f"The native loop's forward pass failed with status {status}.")
        return list(reply), list(seconds)
