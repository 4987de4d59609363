"""The work of one round, and the times that are read from it."""

from __future__ import annotations

import random
import secrets
from collections.abc import Mapping, Sequence
from itertools import cycle

from llamasrv import native
from llamasrv.errors import ModelError
from llamasrv.profiling.gate.rungs import Rung
from llamasrv.profiling.gate.worker import Arrivals, Order

Times = dict[str, dict[str, float]]
"""One round's seconds, by phase and then by rung."""

# A reply of this many tokens has all the costs of starting and ending one.
UNTIMED = 2
# A request's fixed latency is weighed against a reply of this many tokens.
TYPICAL_REPLY = 64
INSTANT = 1e-9


class Blocks:
    def __init__(self, vocab: native.Vocab, depth: int, prompt_tokens: int, decode_tokens: int) -> None:
        words = [token for token in range(vocab.size) if _is_word(vocab.piece(token, special=False))]
        if len(words) < 2:
            raise ModelError("This model's vocabulary has no plain words to measure with.")
        self._random = random.Random()
        self._random.shuffle(words)
        self._token = words.pop()
        self.piece = vocab.piece(self._token).decode().strip()
        self._words = words
        # Prompts that start differently cannot hit a prefix cache, even on a server that knows no cache_salt.
        self._openings = cycle(words)
        self._depth, self._prompt_tokens, self._decode_tokens = depth, prompt_tokens, decode_tokens

    def decode(self, rungs: Sequence[Rung]) -> Times:
        """The difference between a long reply and a short one. Tokens in between may be delivered in lumps."""
        lengths = UNTIMED, UNTIMED + self._decode_tokens
        replies = self._shuffled(rungs, [self._order(self._depth, length) for length in lengths])
        decode = {name: per_token(short, long, self._decode_tokens) for name, (short, long) in replies.items()}
        rest = TYPICAL_REPLY * min(decode["native"], decode["control"])
        return {"decode": decode, "request": {name: long[0][0] + rest for name, (_, long) in replies.items()}}

    def prefill(self, rungs: Sequence[Rung]) -> Times:
        """The difference between a long prompt and one of a single token, in which the fixed latency cancels."""
        replies = self._shuffled(rungs, [self._order(1, 1), self._order(1 + self._prompt_tokens, 1)])
        extra = {name: long[0][0] - short[0][0] for name, (short, long) in replies.items()}
        return {"prefill": {name: max(INSTANT, seconds / self._prompt_tokens) for name, seconds in extra.items()}}

    def _order(self, prompt_tokens: int, length: int) -> Order:
        prompt = [next(self._openings), *self._random.choices(self._words, k=prompt_tokens - 1)]
        return Order(prompt, length, self._token, secrets.token_hex(8))

    def _shuffled(self, rungs: Sequence[Rung], orders: Sequence[Order]) -> Mapping[str, list[Arrivals]]:
        return {rung.name: rung.block(orders) for rung in self._random.sample(rungs, len(rungs))}


def _is_word(piece: bytes) -> bool:
    return piece.removeprefix(b" ").isalpha()


def per_token(short: Arrivals, long: Arrivals, extra_tokens: int) -> float:
    """Each from its first token on, since the time to that is noisy, and longer for a rung that has just woken.

    A server that holds its whole reply back would then seem to take no time, so it is timed from the call.
    """
    is_held_back = long[-1][0] - long[0][0] < long[0][0] / 100
    short_start, long_start = (0, 0) if is_held_back else (short[0][0], long[0][0])
    return max(INSTANT, ((long[-1][0] - long_start) - (short[-1][0] - short_start)) / extra_tokens)
