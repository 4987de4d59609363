"""Tokenizes long unbroken text without overflowing the stack.

Many BPE vocabularies split text with `std::regex`, which recurses for each character of a match: some 25,000 letters
in a row end the process. Cutting the text would change its tokens, so it gets a thread with a stack to match.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from llamasrv.errors import RequestError

LONGEST_RUN = 2**20

_SAFE_RUN = 2048
# About twice what libstdc++ takes.
_STACK_PER_CHARACTER = 1024
# No match of a pre-tokenizer has a space within it, unless it is all white.
_RUNS = [re.compile(rf"(?<!{kind}){kind}{{{_SAFE_RUN},}}") for kind in ("[^ ]", r"\s")]
_stack_size_lock = threading.Lock()


def _longest_run(text: str) -> int:
    return max((run.end() - run.start() for pattern in _RUNS for run in pattern.finditer(text)), default=0)


def with_stack_for(text: str, tokenize: Callable[[], list[int]]) -> list[int]:
    if len(text) < _SAFE_RUN or not (run := _longest_run(text)):
        return tokenize()
    if run > LONGEST_RUN:
        raise RequestError(f"The text has {run:,} characters in a row with no break; the limit is {LONGEST_RUN:,}.")
    with ThreadPoolExecutor(1, "llamasrv-tokenize") as pool:
        # The size is a setting of the process, read as a thread starts.
        with _stack_size_lock:
            usual = threading.stack_size((8 + run * _STACK_PER_CHARACTER // 2**20) * 2**20)
            try:
                tokens = pool.submit(tokenize)
            finally:
                threading.stack_size(usual)
        return tokens.result()
