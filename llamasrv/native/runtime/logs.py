"""Sends llama.cpp's log to `logging`, and captures its errors so that an exception can quote them."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

logger = logging.getLogger("llamasrv.native")

_WARNING, _ERROR, _CONTINUATION = 3, 4, 5  # From `enum ggml_log_level`.
# Lower levels become DEBUG. llama.cpp logs hundreds of INFO lines for each load, and warns about ordinary settings.
# Errors that are not captured stay errors, so that they reach the default handler.
_LEVELS = {_WARNING: logging.INFO, _ERROR: logging.ERROR}


class _ThreadLog(threading.local):
    level = 0
    line = ""
    """The start of a line whose newline has not come yet."""
    errors: list[str] | None = None
    """The list of the innermost `captured_errors`, if any."""
    lines: list[str] | None = None
    """The list of `captured_lines`, if any."""
    copies: list[str] | None = None
    """The list of `copied_lines`, if any."""


_state = _ThreadLog()
_callbacks: list[Any] = []  # Keeps them alive, as C holds only their addresses.


def _on_log(level: int, text: bytes, _: object) -> None:
    if level != _CONTINUATION:
        _state.level = level
    *lines, _state.line = (_state.line + text.decode(errors="replace")).split("\n")
    for line in filter(str.strip, lines):
        if _state.copies is not None:
            _state.copies.append(line)
        if _state.level == _ERROR and _state.errors is not None:
            _state.errors.append(line.strip())
            logger.debug("%s", line)
        elif _state.lines is not None:
            _state.lines.append(line)
        else:
            logger.log(_LEVELS.get(_state.level, logging.DEBUG), "%s", line)


def install(set_callback: Callable[[Any, None], None], callback_type: Any) -> None:
    """Route a library's log here. `set_callback` is its setter, such as `llama_log_set`."""
    _callbacks.append(callback_type(_on_log))
    set_callback(_callbacks[-1], None)


class captured_errors:
    """Collects the errors that llama.cpp logs on this thread in a list, for the caller to raise instead.

    It wraps every forward pass, so it is a class: `contextlib.contextmanager` has several times the overhead.
    """

    def __enter__(self) -> list[str]:
        errors: list[str] = []
        self._outer, _state.errors = _state.errors, errors
        return errors

    def __exit__(self, *_: object) -> None:
        _state.errors = self._outer


@contextmanager
def captured_lines() -> Iterator[list[str]]:
    """Collect what llama.cpp logs on this thread in a list, instead of logging it. Captured errors are left out."""
    lines: list[str] = []
    outer, _state.lines = _state.lines, lines
    try:
        yield lines
    finally:
        _state.lines = outer


@contextmanager
def copied_lines(copies: list[str] | None) -> Iterator[None]:
    """Append what llama.cpp logs on this thread to `copies`, if given. It is logged as usual too."""
    outer, _state.copies = _state.copies, copies
    try:
        yield
    finally:
        _state.copies = outer


def reason(errors: list[str]) -> str:
    """Summarize captured errors for an exception's message, without llama.cpp's function names."""
    # The first lines name the cause. Each later one only says that its caller failed too.
    return "; ".join(line.partition(": ")[2] or line for line in errors[:2]) or "llama.cpp gave no reason"
