"""Raises errors for damaged GGUF files on which llama.cpp would abort the process.

llama.cpp validates a file's structure, but only asserts on its metadata, and a failed `GGML_ASSERT` calls a callback
and then `abort`. So each load runs on a thread of its own, and the callback reports the error and blocks that thread
forever. Loading an intact file is no slower for this.

That thread and the memory of its load are leaked: it cannot return, and ending it would leave the interpreter with
pointers into a freed stack. So a load that keeps aborting is not tried again until its file or its settings change.
"""

from __future__ import annotations

import ctypes
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from llamasrv.errors import LlamasrvError, ModelError
from llamasrv.native import raw
from llamasrv.native.devices import rpc
from llamasrv.native.runtime import logs
from llamasrv.native.runtime.gguf_header import file_versions
from llamasrv.native.vocab import Vocab

_ADVICE = "The file is damaged, or made for another version of llama.cpp: download or convert it again."
# More than one, as an assertion may also fail for a passing reason, such as a lack of memory.
MAX_ABORTS_PER_LOAD = 2

T = TypeVar("T")


class _AbortError(ModelError):
    """llama.cpp aborted, and its thread is blocked."""


# The messages of the aborts so far, by the files' versions and the settings.
_aborts: dict[str, list[str]] = {}


class _LoadState(threading.local):
    outcome: Future[Any] | None = None
    """Set only on a thread that is loading a model."""


_load_state = _LoadState()


def _on_abort(message: bytes) -> None:
    """Handle a ggml abort. The process ends if this returns, so it blocks forever once the error is reported."""
    text = re.sub(r"^\S*[/\\]", "", message.decode(errors="replace"))  # Drops the folder of the C++ source file.
    if rpc.can_survive_abort(text):
        threading.Event().wait()
    elif _load_state.outcome is None:
        logs.logger.critical("llama.cpp is aborting: %s", text)
    else:
        _load_state.outcome.set_exception(_AbortError(f"{text}. {_ADVICE}"))
        threading.Event().wait()


_HOOK = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_on_abort)


def _install_hook() -> None:
    path = raw.library.load()
    ggml = ctypes.CDLL(str(path.with_name("ggml-base.dll") if sys.platform == "win32" else path))
    ggml.ggml_set_abort_callback(_HOOK)


def _run_into(outcome: Future[T], work: Callable[[], T]) -> None:
    _load_state.outcome = outcome
    try:
        outcome.set_result(work())
    except Exception as error:
        outcome.set_exception(error)


def run(path: Path, work: Callable[[], T], settings: object, outcome: Future[T]) -> T:
    """Return the result of `work`, which loads `path` with `settings`, from a new thread on which aborts are caught.

    Another thread may end the wait by setting an exception on `outcome`.
    """
    key = repr((file_versions(path), settings))
    if len(earlier := _aborts.get(key, [])) >= MAX_ABORTS_PER_LOAD:
        raise ModelError(f"Cannot load {path}: {earlier[-1]}")
    _install_hook()
    threading.Thread(target=_run_into, args=[outcome, work], name="llamasrv-load", daemon=True).start()
    try:
        return outcome.result()
    except LlamasrvError as error:
        if isinstance(error, _AbortError):
            _aborts.setdefault(key, []).append(str(error))
        raise ModelError(f"Cannot load {path}: {error}") from None
    except KeyboardInterrupt:
        # The interpreter must not shut down while the loading thread still calls our log callback, so wait for it.
        outcome.exception()
        raise


def load(
    path: Path, make_params: Callable[[], Any], settings: object, outcome: Future[int], log: list[str] | None = None
) -> int:
    """Load a model with `run`, and return its address. `make_params` is guarded too, as it may read the file.

    `log` gets a copy of what llama.cpp logs meanwhile.
    """

    def work() -> int:
        params = make_params()
        with logs.captured_errors() as errors, logs.copied_lines(log):
            address = raw.llama_model_load_from_file(os.fsencode(path), params)
        if not address:
            raise ModelError(logs.reason(errors))
        return int(address)

    try:
        return run(path, work, settings, outcome)
    except KeyboardInterrupt:
        if outcome.done() and not outcome.exception():
            raw.llama_model_free(outcome.result())
        raise


def find_metadata_fault(metadata: Mapping[str, str], vocab: Vocab) -> str | None:
    """Describe a defect that llama.cpp accepts at load but would abort on during a request, or return None."""
    for key, value in metadata.items():
        if key.endswith("_epsilon") and not _is_usable_epsilon(value):
            return f"{key} is {value}. {_ADVICE}"
    if vocab._type == raw.LLAMA_VOCAB_TYPE_SPM and not _has_byte_fallback(vocab):
        return f"its SentencePiece vocabulary lacks the byte tokens that stand in for unknown characters. {_ADVICE}"
    return None


def _is_usable_epsilon(value: str) -> bool:
    try:
        return 0 <= float(value) < math.inf
    except ValueError:  # Not a number, so llama.cpp did not read it.
        return True


def _has_byte_fallback(vocab: Vocab) -> bool:
    """Return whether there is a token for each byte that UTF-8 text can hold, either as `<0xNN>` or as itself."""
    missing = set(range(1, 0xF5)) - {0xC0, 0xC1}
    # Real vocabularies list these tokens first, so the loop ends early.
    for token in range(vocab.size):
        text = raw.llama_vocab_get_text(vocab._handle, token)
        if len(text) == 1 or re.fullmatch(rb"<0x[0-9A-F]{2}>", text):
            missing.discard(text[0] if len(text) == 1 else int(text[3:5], 16))
            if not missing:
                return True
    return False
