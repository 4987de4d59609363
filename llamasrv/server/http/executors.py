"""The threads that prepare requests: parsing, rendering, tokenizing, and building grammars and samplers.

Nothing interrupts a thread, even after its client has left. So each kind of request that can be slow to prepare has a
pool of its own, and a flood of one kind delays no other.
"""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, Literal, get_args

from llamasrv.native.devices import machine

Kind = Literal["parsing", "plain", "long", "constrained", "sampling", "images"]

MAX_PLAIN_BYTES = 32 * 2**10
MAX_PLAIN_CHOICES = 8
# How long a busy thread keeps the GIL from another. A step waits this after each native call, and Python's is 5 ms.
SWITCH_INTERVAL_SECONDS = 0.001
# Parsing never releases the GIL, so more threads would gain nothing. Fetching images waits for other hosts.
_FIXED_THREADS = {"parsing": 1, "images": 8}
_CONSTRAINT_FIELDS = ("tools", "response_format", "regex", "choices", "grammar", "text", "output_config")


def create_executors() -> dict[Kind, Executor]:
    """Return a pool for each kind. They are small, since busy threads share the GIL with the loop and the engines."""
    threads = min(8, max(2, machine.usable_cores() // 2))
    return {
        kind: ThreadPoolExecutor(_FIXED_THREADS.get(kind, threads), f"llamasrv-input-{kind}") for kind in get_args(Kind)
    }


def count_choices(body: Mapping[str, Any]) -> int:
    """Return how many sequences the validated fields of a request ask for."""
    prompt = body.get("prompt")
    prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    return prompts * int(body.get("n", 1))


def kind_of(data: bytearray, body: Mapping[str, Any]) -> Kind:
    """Return the kind of a request, from the text of its body and the validated fields."""
    # DRY's sampler searches the whole vocabulary for its sequence breakers.
    if count_choices(body) > MAX_PLAIN_CHOICES or body.get("dry_multiplier"):
        return "sampling"
    if any(body.get(name) for name in _CONSTRAINT_FIELDS):
        return "constrained"
    if len(data) > MAX_PLAIN_BYTES or "previous_response_id" in body:
        return "long"
    return "images" if b'"image' in data else "plain"
