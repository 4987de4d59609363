"""Makes the choices of a request from its prompts, within limits on the memory and work that they take together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from llamasrv.engine.request import Request
from llamasrv.errors import RequestError
from llamasrv.native import raw

# Every choice has its own copy of its prompt. This limit allows 128 choices of 131,072 tokens.
MAX_PROMPT_TOKENS = 2**24
# A logprob takes about 230 bytes on its way into a response.
MAX_LOGPROBS = 2_000_000


def check_prompt_tokens(n_tokens: int, n: int) -> None:
    """Raise if `n` choices of prompts with `n_tokens` in all are too many."""
    if n_tokens * n > MAX_PROMPT_TOKENS:
        problem = f"One request's prompts may have {MAX_PROMPT_TOKENS:,} tokens, counted once for each choice"
        raise RequestError(f"{problem}. Lower n, or split it.", "n")


def make_choices(requests: Sequence[Request], n: int) -> list[Request]:
    """Return `n` choices for each of `requests`, which differ only in their prompts and `max_tokens`."""
    check_prompt_tokens(sum(len(request.prompt.tokens) for request in requests), n)
    return [_nth(request, index) for request in _within_logprob_limit(requests, n) for index in range(n)]


def _within_logprob_limit(requests: Sequence[Request], n: int) -> Sequence[Request]:
    """Lower `max_tokens` to what `MAX_LOGPROBS` leaves. It is only a bound, which most replies never reach."""
    if (alternatives := requests[0].logprobs) is None:
        return requests
    per_token = n * (alternatives + 1)
    scored = sum(len(request.prompt.tokens) - request.score_start for request in requests if request.score_prompt)
    needed = per_token * (scored + sum(request.max_tokens > 0 for request in requests))
    if needed > MAX_LOGPROBS:
        problem = f"One request may return {MAX_LOGPROBS:,} logprobs, and this one needs at least {needed:,}"
        raise RequestError(f"{problem}. Lower n or logprobs, or split it.", "logprobs")
    max_tokens = (MAX_LOGPROBS // per_token - scored) // len(requests)
    return [replace(request, max_tokens=min(request.max_tokens, max(1, max_tokens))) for request in requests]


def _nth(request: Request, index: int) -> Request:
    """Return a prompt's choice number `index`. Only the first scores the prompt, and each has a seed of its own."""
    if not index:
        return request
    seed = request.seed
    # The last modulus is the sampler's own, which leaves out the value that asks for a random seed.
    seed = None if seed is None else (seed + index * 0x9E3779B9) % 2**64 % raw.LLAMA_DEFAULT_SEED
    return replace(request, seed=seed, score_prompt=False)
