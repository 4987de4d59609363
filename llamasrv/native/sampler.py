"""llama.cpp's sampler chain, fed from a NumPy row."""

from __future__ import annotations

import ctypes
import math
import secrets
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from llamasrv.errors import DecodeError, RequestError
from llamasrv.native import raw
from llamasrv.native._options import checked
from llamasrv.native._owner import Owner
from llamasrv.native.context import Context
from llamasrv.native.sampling import SamplingOptions
from llamasrv.native.vocab import Vocab

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
LONGEST_WINDOW = 2**17
LANES = 1024
FEW_BIASES = 16
# Up to here llama.cpp's own top-k over a pass's only row is no slower than a shortlist from NumPy.
SMALL_VOCABULARY = 160_000
MIROSTAT_SAMPLE = 100


def likeliest(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The ids of a few more than the `count` highest finite logits, unordered; with a `count` of 0, of all.

    The `count`-th highest of the lanes' maxima is a floor under the `count`-th highest logit, and finding it takes
    one vectorized pass where a partial sort takes twenty times as long. Lanes interleave, as common tokens cluster.
    """
    if 0 < count <= LANES // 2 and logits.size >= LANES:
        maxima = logits[: logits.size - logits.size % LANES].reshape(-1, LANES).max(axis=0)
        maxima.partition(-count)
        if (floor := maxima[-count]) > -math.inf:
            return np.nonzero(logits >= floor)[0]
    return (logits > -math.inf).nonzero()[0]


def _window(length: int) -> int:
    # llama.cpp allocates the whole window up front, and reads -1 as "off".
    return LONGEST_WINDOW if length < 0 else min(length, LONGEST_WINDOW)


def _has_penalties(o: SamplingOptions) -> bool:
    return bool(o["repeat_last_n"] and (o["repeat_penalty"] != 1 or o["frequency_penalty"] or o["presence_penalty"]))


def _stages(vocab: Vocab, o: SamplingOptions) -> Iterator[int]:
    """In llama-server's order, less the stages that would do nothing."""
    # The modulus leaves out 0xFFFFFFFF, which asks llama.cpp for a random seed.
    seed = (secrets.randbits(32) if o["seed"] is None else o["seed"]) % raw.LLAMA_DEFAULT_SEED
    if _has_penalties(o):
        penalties = o["repeat_penalty"], o["frequency_penalty"], o["presence_penalty"]
        yield raw.llama_sampler_init_penalties(vocab.size, _window(o["repeat_last_n"]), *penalties)
    if o["dry_multiplier"]:
        breakers = [breaker.encode() for breaker in o["dry_sequence_breakers"]]
        dry = o["dry_multiplier"], o["dry_base"], o["dry_allowed_length"], _window(o["dry_penalty_last_n"])
        strings = (ctypes.c_char_p * len(breakers))(*breakers)
        yield raw.llama_sampler_init_dry(vocab._handle, *dry, strings, len(breakers))
    if o["mirostat"] and o["temperature"]:
        yield raw.llama_sampler_init_temp(o["temperature"])
        control = seed, o["mirostat_tau"], o["mirostat_eta"]
        if o["mirostat"] == 1:
            yield raw.llama_sampler_init_mirostat(vocab.size, *control, MIROSTAT_SAMPLE)
        else:
            yield raw.llama_sampler_init_mirostat_v2(*control)
        return
    if not (o["temperature"] or o["xtc_probability"] or o["typical_p"] < 1):
        yield raw.llama_sampler_init_greedy()
        return
    if o["top_k"] > 0:
        yield raw.llama_sampler_init_top_k(o["top_k"])
    if o["typical_p"] < 1:
        yield raw.llama_sampler_init_typical(o["typical_p"], 1)
    if o["top_p"] < 1:
        yield raw.llama_sampler_init_top_p(o["top_p"], 1)
    if o["min_p"]:
        yield raw.llama_sampler_init_min_p(o["min_p"], 1)
    if o["xtc_probability"]:
        yield raw.llama_sampler_init_xtc(o["xtc_probability"], o["xtc_threshold"], 1, seed)
    # Dividing by less overflows a float, and is greedy in all but name.
    if o["temperature"] > 1e-6:
        yield raw.llama_sampler_init_temp(o["temperature"])
        yield raw.llama_sampler_init_dist(seed)
    else:
        yield raw.llama_sampler_init_greedy()


class Sampler(Owner):
    """Draws one reply's tokens. It remembers them for its penalties, so use one sampler for each reply."""

    def __init__(self, vocab: Vocab, **options: Unpack[SamplingOptions]) -> None:
        o = checked(SamplingOptions, options)
        if o["temperature"] <= 1e-6:
            o["temperature"] = 0
        self._vocab = vocab
        bias = o["logit_bias"] | dict.fromkeys(vocab._suppressed, -math.inf)
        try:
            self._biased = np.array(vocab.check(bias), np.intp)
        except RequestError as error:
            raise RequestError(f"logit_bias: {error}", "logit_bias") from None
        # llama.cpp's stage searches a shortlist for each biased token, so many are better added here.
        self._added_bias = np.array(list(bias.values()), np.float32) if len(bias) > FEW_BIASES else None
        penalty_window = _window(o["repeat_last_n"]) if _has_penalties(o) else 0
        self._memory = max(penalty_window, _window(o["dry_penalty_last_n"]) if o["dry_multiplier"] else 0)
        self._is_argmax = not (o["temperature"] or self._memory or o["xtc_probability"] or o["typical_p"] < 1)
        # A penalty lowers only tokens in its window, so the best top_k afterwards were among these before.
        rewards_repeats = o["repeat_penalty"] < 1 or o["frequency_penalty"] < 0 or o["presence_penalty"] < 0
        is_bounded = o["top_k"] > 0 and not o["mirostat"] and not rewards_repeats
        self._reach = 1 if self._is_argmax else o["top_k"] + self._memory if is_bounded else 0
        is_plain = self._added_bias is None and not self._memory and not o["mirostat"]
        is_plain = is_plain and (bool(bias) or not self._is_argmax)  # NumPy's argmax is several times faster.
        self._is_direct = is_plain and self._reach > 0 and vocab.size <= SMALL_VOCABULARY
        self._candidates = np.zeros(0, CANDIDATE)
        self._first: Any = None
        self._lock = threading.Lock()
        chain = raw.llama_sampler_chain_init(raw.llama_sampler_chain_default_params())
        super().__init__(chain, raw.llama_sampler_free, vocab)
        if bias and self._added_bias is None:
            listed = (raw.llama_logit_bias * len(bias))(*(raw.llama_logit_bias(*pair) for pair in bias.items()))
            raw.llama_sampler_chain_add(chain, raw.llama_sampler_init_logit_bias(vocab.size, len(bias), listed))
        for stage in _stages(vocab, o):
            raw.llama_sampler_chain_add(chain, stage)

    def sample(self, logits: NDArray[np.float32]) -> int:
        """Draw a token and remember it. A logit of -inf forbids its token; `logits` is left as it was."""
        _alive = self._handle
        if self._is_direct and (origin := getattr(getattr(logits, "base", None), "origin", None)):
            context, outputs, _ = origin
            with context._lock, self._lock:
                if context._outputs is outputs and len(outputs) == 1 and context.model.vocab is self._vocab:
                    return self._sample_in_c(context, outputs[0])
        return self._sample_row(np.asarray(logits, np.float32))

    def _sample_row(self, logits: NDArray[np.float32]) -> int:
        if logits.shape != (self._vocab.size,):
            raise RequestError(f"Expected a row of {self._vocab.size} logits, not shape {logits.shape}.", "logits")
        if self._added_bias is not None:
            logits = logits.copy()
            logits[self._biased] += self._added_bias
        elif self._biased.size:
            ids = likeliest(logits, self._reach and self._reach + self._biased.size)
            return self._draw(np.union1d(ids, self._biased[logits[self._biased] > -math.inf]), logits)
        if not self._is_argmax:
            return self._draw(likeliest(logits, self._reach), logits)
        token = int(logits.argmax())
        _require_finite(logits[token])
        return token

    def _draw(self, ids: NDArray[np.intp], logits: NDArray[np.float32]) -> int:
        handle, shortlist = self._handle, logits[ids]
        _require_finite(shortlist.max(initial=-math.inf))
        with self._lock:
            if self._candidates.size < ids.size:
                self._candidates = np.zeros(min(2 * ids.size, logits.size), CANDIDATE)
                self._first = self._candidates.ctypes.data_as(ctypes.POINTER(raw.llama_token_data))
            self._candidates["id"][: ids.size] = ids
            self._candidates["logit"][: ids.size] = shortlist
            candidates = raw.llama_token_data_array(self._first, ids.size, -1, False)
            raw.llama_sampler_apply(handle, candidates)
            if not 0 <= candidates.selected < candidates.size:
                raise DecodeError("The sampler's settings leave no token to choose.")
            token = candidates.data[candidates.selected].id
            if self._memory:
                raw.llama_sampler_accept(handle, token)
        return int(token)

    def _sample_from(self, context: Context, index: int) -> int:
        """As `sample` of that row."""
        if self._is_direct and context._outputs == [index]:
            return self._sample_in_c(context, index)
        return self._sample_row(context.logits(index, copy=False))

    def _sample_in_c(self, context: Context, index: int) -> int:
        """For a pass's only row. With cold caches one call beats NumPy's several, but not once they repeat."""
        token = raw.llama_sampler_sample(self._handle, context._handle, index)
        # In a row with no order, such as one of NaN, the first candidates stay first.
        if token < self._reach:
            _require_finite(context.logits(index, copy=False).max())
        return token

    def accept(self, tokens: Iterable[int]) -> None:
        """Remember tokens that were not drawn here, such as the prompt, for the penalties."""
        handle, tokens = self._handle, self._vocab.check(tokens)
        with self._lock:
            for token in tokens[len(tokens) - min(self._memory, len(tokens)) :]:
                raw.llama_sampler_accept(handle, token)


def _require_finite(best_logit: float) -> None:
    if not math.isfinite(best_logit):
        raise DecodeError("No token can be chosen: every logit is -inf, or the model computed NaN or infinity.")
