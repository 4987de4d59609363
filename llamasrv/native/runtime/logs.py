"""Sends llama.cpp's log to `logging`, and keeps its complaints so that an exception can quote them."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("llamasrv.native")

_WARNING, _ERROR, _CONTINUATION = 3, 4, 5
# llama.cpp's INFO is hundreds of lines a load, and it warns about ordinary settings. Errors that no
# exception quotes still reach the default handler.
_LEVELS = {_WARNING: logging.INFO, _ERROR: logging.ERROR}


class _ThreadLog(threading.local):
    level = 0
    line = ""
    errors: list[str] | None = None


_state = _ThreadLog()
_callbacks: list[Any] = []


def _receive(level: int, text: bytes, _: object) -> None:
    if level != _CONTINUATION:
        _state.level = level
    *lines, _state.line = (_state.line + text.decode(errors="replace")).split("\n")
    for line in filter(str.strip, lines):
        if _state.level == _ERROR and _state.errors is not None:
            _state.errors.append(line.strip())
            logger.debug("%s", line)
        else:
            logger.log(_LEVELS.get(_state.level, logging.DEBUG), "%s", line)


def install(set_callback: Callable[[Any, None], None], callback_type: Any) -> None:
    _callbacks.append(callback_type(_receive))
    set_callback(_callbacks[-1], None)


class captured_errors:  # Not a generator, which would cost each forward pass several times as much.
    """The errors that llama.cpp logs on this thread, for the caller to raise instead."""

    def __enter__(self) -> list[str]:
        errors: list[str] = []
        self._outer, _state.errors = _state.errors, errors
        return errors

    def __exit__(self, *_: object) -> None:
        _state.errors = self._outer


def reason(errors: list[str]) -> str:
    """The first lines name the cause; each later one only says that its caller failed too."""
    return "; ".join(line.partition(": ")[2] or line for line in errors[:2]) or "llama.cpp gave no reason"
