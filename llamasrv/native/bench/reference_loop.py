"""Calls `reference_loop.c`, the native loop that llamasrv is measured against."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_float, c_int32, c_void_p
from pathlib import Path

from llamasrv.errors import DecodeError, LibraryError
from llamasrv.native import raw
from llamasrv.native.context import Context
from llamasrv.native.runtime import threadpool
from llamasrv.native.runtime.compiler import Program
from llamasrv.native.sampling.sampler import Sampler

PROGRAM = Program(Path(__file__).with_name("reference_loop.c"))
# In the order of `struct functions`.
FUNCTIONS = (
    "batch_ext_clear",
    "batch_ext_add_token",
    "batch_ext_set_pos",
    "batch_ext_set_output_logits",
    "process",
    "synchronize",
    "get_logits_ith",
    "sampler_sample",
    "token_to_piece",
)


class Loop:
    """The compiled loop, bound to a context. It runs on sequence 0, and clears the KV cache first."""

    def __init__(self, compiled: Path, context: Context) -> None:
        try:
            self._generate = ctypes.CDLL(str(compiled)).generate
        except OSError as error:
            raise LibraryError(f"Cannot load the native loop: {error}. Delete {compiled} to rebuild it.") from None
        self._generate.argtypes = [*[c_void_p] * 6, c_int32, c_int32, c_int32, c_float, c_int32, *[c_void_p] * 3]
        addresses = [ctypes.cast(getattr(raw, f"llama_{name}"), c_void_p) for name in FUNCTIONS]
        self._functions = (c_void_p * len(addresses))(*addresses)
        self._context = context
        self.forward = c_double()
        """The seconds spent in forward passes so far."""

    def generate(
        self, prompt: Sequence[int], count: int, sampler: Sampler, biased_token: int, bias: float
    ) -> tuple[list[int], list[float]]:
        """Sample `count` tokens with `bias` added to one logit. Return them, and the seconds from the start to each."""
        context, vocab = self._context, self._context.model.vocab
        *prompt, biased_token = vocab.check([*prompt, biased_token])
        if not prompt:
            raise DecodeError("The native loop needs a prompt.")
        tokens, output, seconds = (c_int32 * len(prompt))(*prompt), (c_int32 * count)(), (c_double * count)()
        threadpool.claim_openmp_team()
        with context._lock:
            context.clear()
            objects = self._functions, context._handle, context._native_batch, vocab._handle, sampler._handle
            status = self._generate(
                *objects,
                tokens,
                len(tokens),
                context.n_batch,
                biased_token,
                bias,
                count,
                output,
                seconds,
                ctypes.byref(self.forward),
            )
        if status:
            raise DecodeError(f"The native loop's forward pass failed with status {status}.")
        return list(output), list(seconds)
