"""The work of one round, and the times that are read from it."""

from __future__ import annotations

import random
import secrets
from collections.abc import Mapping, Sequence
from itertools import cycle

from llamasrv import native
from llamasrv.errors import ModelError
from llamasrv.profiling.gate.rungs import Rung, Timing
from llamasrv.profiling.gate.worker import Order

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
        lengths = UNTIMED, UNTIMED + self._decode_tokens
        pairs = self._shuffled(rungs, [self._order(self._depth, length) for length in lengths])
        times = per_token("decode", pairs, self._decode_tokens)
        rest = TYPICAL_REPLY * times["decode"]["native"]
        return times | {"request": {name: long.first_token + rest for name, (_, long) in pairs.items()}}

    def prefill(self, rungs: Sequence[Rung]) -> Times:
        pairs = self._shuffled(rungs, [self._order(1, 1), self._order(1 + self._prompt_tokens, 1)])
        return per_token("prefill", pairs, self._prompt_tokens)

    def _order(self, prompt_tokens: int, length: int) -> Order:
        prompt = [next(self._openings), *self._random.choices(self._words, k=prompt_tokens - 1)]
        return Order(prompt, length, self._token, secrets.token_hex(8))

    def _shuffled(self, rungs: Sequence[Rung], orders: Sequence[Order]) -> Mapping[str, Sequence[Timing]]:
        """A process that has just been resumed is slow, so its first order is thrown away."""
        orders = [self._order(1, 1), *orders]
        return {rung.name: rung.block(orders)[1:] for rung in self._random.sample(rungs, len(rungs))}


def _is_word(piece: bytes) -> bool:
    return piece.removeprefix(b" ").isalpha()


def per_token(phase: str, pairs: Mapping[str, Sequence[Timing]], extra_tokens: int) -> Times:
    """From a short order and a long one. Fixed latency cancels in their difference, and lumps in delivery do not count.

    Under `phase`, every rung is charged native's forward passes of this round and its own work. Under `phase wall`,
    it is charged the time that it took.
    """

    def extra(name: str, field: str) -> float:
        short, long = pairs[name]
        return float(getattr(long, field) - getattr(short, field)) / extra_tokens

    forward, metered = extra("native", "forward"), [name for name, (short, _) in pairs.items() if short.own is not None]
    return {
        phase: {name: max(INSTANT, forward + extra(name, "own")) for name in metered},
        f"{phase} wall": {name: max(INSTANT, extra(name, "wall")) for name in pairs},
    }
