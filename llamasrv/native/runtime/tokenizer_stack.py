"""Tokenizes long unbroken text without overflowing the stack.

Many BPE vocabularies split text with `std::regex`, which recurses for each character of a match: some 25,000 letters
in a row crash the process. Splitting the text would change its tokens, so such text is tokenized on a thread with a
large enough stack. A "run" here is a stretch of text without a space, or one of whitespace alone.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from llamasrv.errors import RequestError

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
    stack_mib = 8 + run * _STACK_BYTES_PER_CHARACTER // 2**20
    with ThreadPoolExecutor(1, "llamasrv-tokenize") as pool:
        # The stack size is a process-wide setting, which is read when `submit` starts the thread.
        with _stack_size_lock:
            previous_size = threading.stack_size(stack_mib * 2**20)
            try:
                tokens = pool.submit(tokenize)
            finally:
                threading.stack_size(previous_size)
        return tokens.result()
