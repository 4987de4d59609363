"""llama.cpp's sampler chain, applied to a NumPy row of logits.

Most of the cost of sampling is in handling the whole vocabulary. So the chain usually gets only a shortlist: the
highest logits, found with NumPy, and enough of them that it samples the same token as it would from all.

To add a sampler:

1. Declare its option in `SamplerChainOptions` (`options.py`), with llama-server's name, its bounds, a description,
   and a default that turns it off. `Sampler`, `LLM`'s calls, request bodies and flags get it from there. That makes
   it public surface, to be kept for good: run `python -m tests.compatibility.surface`, and add it to the manual.
2. In `_stages`, yield its `raw.llama_sampler_init_*` when it is on, at its place in llama-server's order: logit bias,
   penalties, DRY, top-n-sigma, top-k, typical, top-p, min-p, XTC, temperature. Mind the early returns for Mirostat and
   for greedy sampling.
3. In `Sampler.__init__`, correct each shortcut whose assumption it breaks:
   - `_is_argmax` skips the chain. It assumes that the highest logit wins at a temperature of 0.
   - `_shortlist_size` assumes that the stages before top-k only lower the logits of recent tokens. If one raises a
     logit, or reads the whole distribution as top-n-sigma does, the size must be 0, which means every token. Grammars
     rely on it too, through `BatchSampler.n_candidates`.
   - `BatchSampler.address` assumes that a stage takes microseconds on a shortlist, as nothing times it there.
   - `_history_length` is how many past tokens any stage reads. At 0, the chain is not told of sampled tokens.
4. Add values for it to `choices` in `tests/native/test_sampler.py`. That test compares every shortcut with llama.cpp's
   chain over the whole vocabulary.
"""

from __future__ import annotations

import ctypes
import math
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from llamasrv._options import checked
from llamasrv.errors import DecodeError, RequestError
from llamasrv.native import raw
from llamasrv.native.context import Context
from llamasrv.native.runtime.handles import Handle, Owner
from llamasrv.native.sampling.options import BANNED_BIAS, SamplingOptions
from llamasrv.native.vocab import Vocab

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
MAX_WINDOW = 2**17
N_STRIPES = 1024
# llama.cpp's logit bias stage searches the candidates for each biased token, so more than this are added with NumPy.
MAX_NATIVE_BIASES = 16
# Up to this size, llama.cpp's own top-k over a batch's only row is no slower than a shortlist (252 against 277 µs at
# 152,000 tokens). For eight rows the shortlist takes half the time, and for greedy sampling a sixth.
SMALL_VOCABULARY = 160_000
MIROSTAT_CANDIDATES = 100
# Dividing by less overflows a float, and is greedy in all but name.
MIN_TEMPERATURE = 1e-6
# `parallel_sampler.c` has room for this many candidates, besides the biased tokens.
MAX_PARALLEL_SHORTLIST = 1024
NO_CHOICE_MESSAGE = "No token can be chosen: every logit is -inf, or the model computed NaN or infinity."


def top_token_ids(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """Return the ids of at least the `count` highest finite logits, unordered; with a `count` of 0, of all.

    The row is split into stripes. The `count`-th highest of their maxima is a lower bound on the `count`-th highest
    logit, and finding it takes one vectorized scan, where a partial sort takes twenty times as long. The stripes
    interleave, because common tokens have neighbouring ids.
    """
    if 0 < count <= N_STRIPES // 2 and logits.size >= N_STRIPES:
        stripe_maxima = logits[: logits.size - logits.size % N_STRIPES].reshape(-1, N_STRIPES).max(axis=0)
        stripe_maxima.partition(-count)
        if (threshold := stripe_maxima[-count]) > -math.inf:
            return np.nonzero(logits >= threshold)[0]
    return (logits > -math.inf).nonzero()[0]


def gumbel_noise(key: int, token: int) -> float:
    """Return the noise that `parallel_sampler.c` adds to a token's log-probability. See `BatchSampler.share_noise`."""
    bits = (key * 0x9E3779B97F4A7C15 + token * 0xD1B54A32D192ED03) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return -math.log(-math.log((((bits ^ bits >> 31) >> 12) + 0.5) / 2**52))


def _window(length: int) -> int:
    # llama.cpp allocates the whole window up front, and reads -1 as "off".
    return MAX_WINDOW if length < 0 else min(length, MAX_WINDOW)


def _has_penalties(options: SamplingOptions) -> bool:
    return bool(
        options["repeat_last_n"]
        and (options["repeat_penalty"] != 1 or options["frequency_penalty"] or options["presence_penalty"])
    )


def _dry_stage(vocab: Vocab, options: SamplingOptions) -> Handle | None:
    """Create the DRY stage for chains to clone, if it is on. That searches the whole vocabulary for each breaker."""
    if not options["dry_multiplier"]:
        return None
    breakers = [breaker.encode() for breaker in options["dry_sequence_breakers"]]
    dry = (
        options["dry_multiplier"],
        options["dry_base"],
        options["dry_allowed_length"],
        _window(options["dry_penalty_last_n"]),
    )
    strings = (ctypes.c_char_p * len(breakers))(*breakers)
    return Handle(raw.llama_sampler_init_dry(vocab._handle, *dry, strings, len(breakers)), raw.llama_sampler_free)


def _stages(vocab: Vocab, options: SamplingOptions, dry: Handle | None) -> Iterator[int]:
    """Create the stages of the chain in llama-server's order, less those that would do nothing."""
    # The modulus leaves out 0xFFFFFFFF, which asks llama.cpp for a random seed.
    seed = (secrets.randbits(32) if options["seed"] is None else options["seed"]) % raw.LLAMA_DEFAULT_SEED
    if _has_penalties(options):
        penalties = options["repeat_penalty"], options["frequency_penalty"], options["presence_penalty"]
        yield raw.llama_sampler_init_penalties(vocab.size, _window(options["repeat_last_n"]), *penalties)
    if dry:
        yield raw.llama_sampler_clone(dry)
    if options["mirostat"] and options["temperature"]:
        yield raw.llama_sampler_init_temp(options["temperature"])
        control = seed, options["mirostat_tau"], options["mirostat_eta"]
        if options["mirostat"] == 1:
            yield raw.llama_sampler_init_mirostat(vocab.size, *control, MIROSTAT_CANDIDATES)
        else:
            yield raw.llama_sampler_init_mirostat_v2(*control)
        return
    if not (options["temperature"] or options["xtc_probability"] or options["typical_p"] < 1):
        yield raw.llama_sampler_init_greedy()
        return
    if options["top_n_sigma"] > 0:
        yield raw.llama_sampler_init_top_n_sigma(options["top_n_sigma"])
    if options["top_k"] > 0:
        yield raw.llama_sampler_init_top_k(options["top_k"])
    if options["typical_p"] < 1:
        yield raw.llama_sampler_init_typical(options["typical_p"], 1)
    if options["top_p"] < 1:
        yield raw.llama_sampler_init_top_p(options["top_p"], 1)
    if options["min_p"]:
        yield raw.llama_sampler_init_min_p(options["min_p"], 1)
    if options["xtc_probability"]:
        yield raw.llama_sampler_init_xtc(options["xtc_probability"], options["xtc_threshold"], 1, seed)
    if options["temperature"] > MIN_TEMPERATURE:
        yield raw.llama_sampler_init_temp(options["temperature"])
        yield raw.llama_sampler_init_dist(seed)
    else:
        yield raw.llama_sampler_init_greedy()


class Sampler(Owner):
    """Samples the tokens of one sequence. It remembers them for its penalties, so use one for each sequence."""

    def __init__(self, vocab: Vocab, **options: Unpack[SamplingOptions]) -> None:
        options = checked(SamplingOptions, options)
        if options["temperature"] <= 1e-6:
            options["temperature"] = 0
        self._vocab = vocab
        bias = options["logit_bias"] | dict.fromkeys(vocab._suppressed, -math.inf)
        try:
            self._biased = np.array(vocab.check(bias), np.intp)
        except RequestError as error:
            raise RequestError(f"logit_bias: {error}", "logit_bias") from None
        self._added_bias = np.array(list(bias.values()), np.float32) if len(bias) > MAX_NATIVE_BIASES else None
        penalty_window = _window(options["repeat_last_n"]) if _has_penalties(options) else 0
        dry_window = _window(options["dry_penalty_last_n"]) if options["dry_multiplier"] else 0
        self._history_length = max(penalty_window, dry_window)
        self._is_argmax = not (
            options["temperature"] or self._history_length or options["xtc_probability"] or options["typical_p"] < 1
        )
        # A penalty lowers only tokens in its window, so the best top_k afterwards were among these before.
        rewards_repeats = (
            options["repeat_penalty"] < 1 or options["frequency_penalty"] < 0 or options["presence_penalty"] < 0
        )
        uses_sigma = options["top_n_sigma"] > 0 and not self._is_argmax
        # A banned token's finite bias would swamp the standard deviation, so it is masked as well.
        self._masked = [token for token, added in bias.items() if added == BANNED_BIAS] if uses_sigma else []
        is_bounded = options["top_k"] > 0 and not (options["mirostat"] or rewards_repeats or uses_sigma)
        if self._is_argmax:
            self._shortlist_size = 1
        elif is_bounded:
            self._shortlist_size = options["top_k"] + self._history_length
        else:
            self._shortlist_size = 0  # Every token.
        is_plain = self._added_bias is None and not self._history_length and not options["mirostat"]
        is_plain = is_plain and (bool(bias) or not self._is_argmax)  # NumPy's argmax is several times faster.
        self._can_sample_in_c = is_plain and self._shortlist_size > 0 and vocab.size <= SMALL_VOCABULARY
        self._options = options
        self._native_bias = bias if self._added_bias is None else {}
        self._dry = _dry_stage(vocab, options)
        self._create_chain()

    def _create_chain(self) -> None:
        """Create all that changes as it samples."""
        vocab, bias = self._vocab, self._native_bias
        self._candidates = np.zeros(0, CANDIDATE)
        self._first: Any = None
        self._lock = threading.Lock()
        chain = raw.llama_sampler_chain_init(raw.llama_sampler_chain_default_params())
        super().__init__(chain, raw.llama_sampler_free, vocab)
        if bias:
            listed = (raw.llama_logit_bias * len(bias))(*(raw.llama_logit_bias(*pair) for pair in bias.items()))
            raw.llama_sampler_chain_add(chain, raw.llama_sampler_init_logit_bias(vocab.size, len(bias), listed))
        for stage in _stages(vocab, self._options, self._dry):
            raw.llama_sampler_chain_add(chain, stage)

    def sample(self, logits: NDArray[np.float32]) -> int:
        """Sample a token and remember it. A logit of -inf forbids its token; `logits` is left as it was."""
        _alive = self._handle
        # A view from `Context.logits(copy=False)` knows its context, so llama.cpp can read the row in place.
        if self._can_sample_in_c and (origin := getattr(getattr(logits, "base", None), "origin", None)):
            context, outputs, _ = origin
            with context._lock, self._lock:
                if context._outputs is outputs and len(outputs) == 1 and context.model.vocab is self._vocab:
                    return self._sample_in_c(context, outputs[0])
        return self._sample_row(np.asarray(logits, np.float32))

    def _sample_row(self, logits: NDArray[np.float32]) -> int:
        if logits.shape != (self._vocab.size,):
            raise RequestError(f"Expected a row of {self._vocab.size} logits, not shape {logits.shape}.", "logits")
        if self._masked:
            rest = logits.copy()
            rest[self._masked] = -math.inf
            logits = rest if rest.max() > -math.inf else logits
        if self._added_bias is not None:
            logits = logits.copy()
            logits[self._biased] += self._added_bias
        elif self._biased.size:
            # Each biased token may drop out of the shortlist, or enter it from anywhere.
            ids = top_token_ids(logits, self._shortlist_size + self._biased.size if self._shortlist_size else 0)
            return self._apply_chain(np.union1d(ids, self._biased[logits[self._biased] > -math.inf]), logits)
        if not self._is_argmax:
            return self._apply_chain(top_token_ids(logits, self._shortlist_size), logits)
        token = int(logits.argmax())
        _require_finite(logits[token])
        return token

    def _apply_chain(self, ids: NDArray[np.intp], logits: NDArray[np.float32]) -> int:
        """Run the chain on the tokens `ids`, and return the one that it selects."""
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
            if self._history_length:
                raw.llama_sampler_accept(handle, token)
        return int(token)

    def _sample_in_c(self, context: Context, index: int) -> int:
        """Sample a batch's only row in one C call, which with cold CPU caches beats NumPy's several."""
        token = raw.llama_sampler_sample(self._handle, context._handle, index)
        # In a row with no order, such as one of NaN, the first candidates stay first.
        if token < self._shortlist_size:
            _require_finite(context.logits(index, copy=False).max())
        return token

    def accept(self, tokens: Iterable[int]) -> None:
        """Remember tokens that were not sampled here, such as the prompt, for the penalties."""
        handle, tokens = self._handle, self._vocab.check(tokens)
        with self._lock:
            for token in tokens[len(tokens) - min(self._history_length, len(tokens)) :]:
                raw.llama_sampler_accept(handle, token)


class _Settings(ctypes.Structure):
    """`struct sampler` of `parallel_sampler.c`."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("chain", "biased", "bias")),
        *((name, ctypes.c_int32) for name in ("n_biased", "shortlist_size")),
        ("noise", ctypes.c_uint64),
    )


class BatchSampler(Sampler):
    """The engine's sampler, which reads logits from the context and tells a grammar how much to mask."""

    address = 0
    """For `ParallelSampler.add`. It is 0 if the settings may be slow, as the engine must then time this sampler."""

    def _create_chain(self) -> None:
        super()._create_chain()
        if 0 < self._shortlist_size <= MAX_PARALLEL_SHORTLIST and not self._dry:
            bias = None if self._added_bias is None else self._added_bias.ctypes.data
            sizes = self._biased.size, self._shortlist_size
            self._settings = _Settings(self._handle._as_parameter_, self._biased.ctypes.data, bias, *sizes)
            self.address = ctypes.addressof(self._settings)

    @property
    def is_argmax(self) -> bool:
        """Whether it always takes the highest logit, and so keeps no state."""
        return self._is_argmax

    @property
    def temperature(self) -> float:
        return self._options["temperature"]

    def share_noise(self) -> int | None:
        """Have `ParallelSampler` draw with Gumbel noise from now on, and return the key of the next token's noise.

        Each later token has the next key. A drafter that adds the same noise to its own logits picks the token that
        will be drawn more often, and the distribution stays the same. Returns None for a seeded or greedy sampler.
        """
        if not self.address or self._options["seed"] is not None or self.temperature <= MIN_TEMPERATURE:
            return None
        self._settings.noise = self._settings.noise or 1 + secrets.randbits(62)
        return int(self._settings.noise)

    @property
    def n_candidates(self) -> int:
        """How many of the highest allowed logits can affect the choice; 0 if all can."""
        return 0 if self._biased.size else self._shortlist_size

    def fresh(self, seed: int | None) -> Self:
        """Return a sampler with the same options, but with `seed` and no history. It shares what is costly to make."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _options=self._options | {"seed": seed})
        other._create_chain()
        return other

    def accept_prompt(self, tokens: Sequence[int]) -> None:
        """As `accept`, but skip the negative ids of images, and read no further back than the penalties do."""
        if self._history_length:
            recent = islice((token for token in reversed(tokens) if token >= 0), self._history_length)
            self.accept(list(recent)[::-1])

    def sample_from(self, context: Context, index: int) -> int:
        """Sample from the logits after token `index` of the context's last batch."""
        if self._can_sample_in_c and context._outputs == [index]:
            return self._sample_in_c(context, index)
        return self._sample_row(context.logits(index, copy=False))


def _require_finite(best_logit: float) -> None:
    if not math.isfinite(best_logit):
        raise DecodeError(NO_CHOICE_MESSAGE)
