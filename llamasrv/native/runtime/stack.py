"""Runs native code that recurses deeply, above all the tokenizer on long unbroken text, on a stack that holds it.

Many BPE vocabularies split text with `std::regex`, which recurses for each character of a match: some 25,000 letters
in a row crash the process. Splitting the text would change its tokens, so such text is tokenized on a thread with a
large enough stack. A "run" here is a stretch of text without a space, or one of whitespace alone.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llamasrv.errors import RequestError

T = TypeVar("T")

MAX_RUN = 2**20

_MIN_RISKY_RUN = 2048
# About twice what libstdc++ takes.
_STACK_BYTES_PER_CHARACTER = 1024
# A pre-tokenizer's match has no space inside it unless it is all whitespace, so a run bounds a match's length.
_LONG_RUN_PATTERNS = [re.compile(rf"(?<!{kind}){kind}{{{_MIN_RISKY_RUN},}}") for kind in ("[^ ]", r"\s")]
_stack_size_lock = threading.Lock()


def _longest_run(text: str) -> int:
    """Return the length of the longest run, or 0 if all are shorter than `_MIN_RISKY_RUN`."""
    return max((run.end() - run.start() for pattern in _LONG_RUN_PATTERNS for run in pattern.finditer(text)), default=0)


def with_stack_for(text: str, tokenize: Callable[[], list[int]]) -> list[int]:
    """Call `tokenize`, on a thread with a larger stack if `text` needs one."""
    if len(text) < _MIN_RISKY_RUN or not (run := _longest_run(text)):
        return tokenize()
    if run > MAX_RUN:
        raise RequestError(f"The text has {run:,} characters in a row with no break; the limit is {MAX_RUN:,}.")
    return with_stack(run * _STACK_BYTES_PER_CHARACTER, tokenize)


def with_stack(n_bytes: int, work: Callable[[], T]) -> T:
    """Call `work` on a thread whose stack has `n_bytes` more than the usual 8 MiB."""
    with ThreadPoolExecutor(1, "llamasrv-stack") as pool:
        # The stack size is a process-wide setting, which is read when `submit` starts the thread.
        with _stack_size_lock:
            previous_size = threading.stack_size((8 + n_bytes // 2**20) * 2**20)
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(previous_size)
        return result.result()
