"""Compiles and calls `loop.c`, the native loop that llamasrv is measured against."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from ctypes import c_double, c_float, c_int32, c_void_p
from pathlib import Path

from llamasrv.errors import DecodeError, LibraryError
from llamasrv.native import _threads, raw
from llamasrv.native.context import Context
from llamasrv.native.sampler import Sampler

SOURCE = Path(__file__).with_name("loop.c")
# In the order of `struct functions`.
FUNCTIONS = ("batch_get_one", "decode", "get_logits_ith", "sampler_sample", "token_to_piece")
FIX = "Install one (apt install gcc, or xcode-select --install), or name yours in the variable CC."


def file_name() -> str:
    """Differs whenever the compiled file would."""
    key = SOURCE.read_bytes() + f"{raw.library.commit} {platform.system()} {platform.machine()}".encode()
    return f"loop-{hashlib.sha256(key).hexdigest()[:16]}.so"


def compile_to(target: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    flags = ["-O2", "-w", "-shared", "-fPIC", "-I", str(raw.library.include_folder())]
    try:
        subprocess.run([*compiler, *flags, SOURCE, "-o", target], check=True, capture_output=True, errors="replace")
    except OSError as error:
        raise LibraryError(f"The native loop needs a C compiler ({compiler[0]}: {error.strerror}). {FIX}") from None
    except subprocess.CalledProcessError as error:
        reason = f"{compiler[0]} failed: {error.stderr.strip()[-1000:]}"
        raise LibraryError(f"The native loop needs a working C compiler ({reason}). {FIX}") from None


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
