"""Runs one round, which is a block of the same requests on each layer, and derives the times per token."""

from __future__ import annotations

import random
import secrets
from collections.abc import Mapping, Sequence
from itertools import cycle

from llamasrv import native
from llamasrv.errors import ModelError
from llamasrv.profiling.gate.layers import Layer, Timing
from llamasrv.profiling.gate.verdicts import KERNELS, REFERENCES
from llamasrv.profiling.gate.worker import Request

Times = dict[str, dict[str, float]]
"""One round's seconds, by phase and then by layer."""

# An output of this many tokens has all the costs of starting and ending one.
UNTIMED_TOKENS = 2
# A request's fixed latency is weighed against an output of this many tokens.
TYPICAL_OUTPUT_TOKENS = 64
MIN_SECONDS = 1e-9


class BlockRunner:
    """Makes random prompts, and runs decode and prefill rounds with them."""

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
        self._first_tokens = cycle(words)
        self._depth, self._prompt_tokens, self._decode_tokens = depth, prompt_tokens, decode_tokens

    def decode(self, layers: Sequence[Layer]) -> Times:
        """Run one round of a short and a long output, and return the times of the decode and request phases."""
        lengths = UNTIMED_TOKENS, UNTIMED_TOKENS + self._decode_tokens
        pairs = self._run_shuffled(layers, [self._request(self._depth, length) for length in lengths])
        times = per_token("decode", pairs, self._decode_tokens)
        rest = TYPICAL_OUTPUT_TOKENS * times["decode"]["native"]
        latencies = {name: long.first_token + rest for name, (_, long) in pairs.items() if name != KERNELS}
        return times | {"request": latencies}

    def prefill(self, layers: Sequence[Layer]) -> Times:
        """Run one round of a short and a long prompt, and return the times of the prefill phases."""
        pairs = self._run_shuffled(layers, [self._request(1, 1), self._request(1 + self._prompt_tokens, 1)])
        return per_token("prefill", pairs, self._prompt_tokens)

    def _request(self, prompt_tokens: int, length: int) -> Request:
        prompt = [next(self._first_tokens), *self._random.choices(self._words, k=prompt_tokens - 1)]
        return Request(prompt, length, self._token, secrets.token_hex(8))

    def _run_shuffled(self, layers: Sequence[Layer], requests: Sequence[Request]) -> Mapping[str, Sequence[Timing]]:
        """Run the requests on each layer, in random order of layers."""
        # A process that has just been resumed is slow, so its first request is thrown away.
        requests = [self._request(1, 1), *requests]
        return {layer.name: layer.block(requests)[1:] for layer in self._random.sample(layers, len(layers))}


def _is_word(piece: bytes) -> bool:
    return piece.removeprefix(b" ").isalpha()


def per_token(phase: str, pairs: Mapping[str, Sequence[Timing]], extra_tokens: int) -> Times:
    """Return each layer's seconds per token, from its timings of a short request and a long one.

    Fixed latency cancels in their difference, and it does not matter that tokens are delivered in bursts. Under
    `phase`, a layer is charged native's forward passes of this round plus its own work. Under `phase wall`, it is
    charged its elapsed time. The `kernels` layer is only under `phase forward`, with its own forward passes.
    """

    def extra(name: str, field: str) -> float:
        short, long = pairs[name]
        return float(getattr(long, field) - getattr(short, field)) / extra_tokens

    overhead_layers = [name for name in pairs if name != KERNELS]
    metered = [name for name in overhead_layers if pairs[name][0].own is not None]
    forward = extra("native", "forward")
    times = {
        phase: {name: max(MIN_SECONDS, forward + extra(name, "own")) for name in metered},
        f"{phase} wall": {name: max(MIN_SECONDS, extra(name, "wall")) for name in overhead_layers},
    }
    if KERNELS in pairs:
        times[f"{phase} forward"] = {name: max(MIN_SECONDS, extra(name, "forward")) for name in (*REFERENCES, KERNELS)}
    return times
