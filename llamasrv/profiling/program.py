"""Runs a user's program for the profiler."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from llamasrv.errors import RequestError

_STANDARD_ERROR = 2


def run_program(command: Sequence[str], variables: Mapping[str, str] = {}) -> int:
    """Run `command` to its end, and return its exit status. Ctrl-C ends the program, and not the profiler.

    Its output goes to standard error, as the profiler's result has standard output.
    """
    if isinstance(command, str) or not command:
        raise RequestError('command is a list of words, such as ["python", "app.py"].', "command")
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # A handler, as a child would inherit SIG_IGN.
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: None))
        try:
            return subprocess.call(command, env={**os.environ, **variables}, stdout=_STANDARD_ERROR)
        except OSError as error:
            raise RequestError(f"Cannot run {command[0]}: {error.strerror}.", "command") from None
