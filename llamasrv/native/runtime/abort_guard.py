"""Turns what a damaged GGUF would do to the process into errors, at no cost to a sound one.

llama.cpp checks a file's structure, but asserts about its metadata, and a failed assertion calls a hook and then
`abort`. So a load runs on a thread of its own, which the hook never lets go on. What that load had allocated is lost.
"""

from __future__ import annotations

import ctypes
import math
import os
import re
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from llamasrv.errors import LlamasrvError, ModelError
from llamasrv.native import _log, _rpc, raw
from llamasrv.native.vocab import Vocab

_FIX = "The file is damaged, or made for another version of llama.cpp: download or convert it again."


class _Loading(threading.local):
    outcome: Future[int] | None = None


_loading = _Loading()


def _on_abort(message: bytes) -> None:
    text = re.sub(r"^\S*[/\\]", "", message.decode(errors="replace"))
    if _rpc.can_outlive(text):
        threading.Event().wait()
    elif _loading.outcome is None:
        _log.logger.critical("llama.cpp is aborting: %s", text)
    else:
        _loading.outcome.set_exception(ModelError(f"{text}. {_FIX}"))
        threading.Event().wait()


_HOOK = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_on_abort)


def _install_hook() -> None:
    path = raw.library.load()
    ggml = ctypes.CDLL(str(path.with_name("ggml-base.dll") if sys.platform == "win32" else path))
    ggml.ggml_set_abort_callback(_HOOK)


def _load_into(outcome: Future[int], path: Path, params: Any) -> None:
    _loading.outcome = outcome
    try:
        with _log.captured_errors() as errors:
            address = raw.llama_model_load_from_file(os.fsencode(path), params)
        if not address:
            raise ModelError(_log.reason(errors))
        outcome.set_result(address)
    except Exception as error:
        outcome.set_exception(error)


def load(path: Path, params: Any, outcome: Future[int]) -> int:
    """The address of the loaded model. Another thread may end the wait by failing `outcome`."""
    _install_hook()
    threading.Thread(target=_load_into, args=[outcome, path, params], name="llamasrv-load", daemon=True).start()
    try:
        return outcome.result()
    except LlamasrvError as error:
        raise ModelError(f"Cannot load {path}: {error}") from None
    except KeyboardInterrupt:
        # The interpreter must not shut down under a thread that still calls our log from C++.
        if not outcome.exception():
            raw.llama_model_free(outcome.result())
        raise


def latent_fault(metadata: Mapping[str, str], vocab: Vocab) -> str | None:
    """What llama.cpp loads without complaint, and aborts on in the middle of a request."""
    for key, value in metadata.items():
        if key.endswith("_epsilon") and not _is_usable_epsilon(value):
            return f"{key} is {value}. {_FIX}"
    if vocab._type == raw.LLAMA_VOCAB_TYPE_SPM and not _has_every_byte(vocab):
        return f"its SentencePiece vocabulary lacks the byte tokens that stand in for unknown characters. {_FIX}"
    return None


def _is_usable_epsilon(value: str) -> bool:
    try:
        return 0 <= float(value) < math.inf
    except ValueError:  # Not a number, so llama.cpp did not read it.
        return True


def _has_every_byte(vocab: Vocab) -> bool:
    # No UTF-8 text has the others, and llama.cpp takes a byte as itself too. Real vocabularies list them early.
    missing = set(range(1, 0xF5)) - {0xC0, 0xC1}
    for token in range(vocab.size):
        text = raw.llama_vocab_get_text(vocab._handle, token)
        if len(text) == 1 or re.fullmatch(rb"<0x[0-9A-F]{2}>", text):
            missing.discard(text[0] if len(text) == 1 else int(text[3:5], 16))
            if not missing:
                return True
    return False
