"""Measures how far kernels and KV cache types move a model's next-token distribution.

The text is Python's own language reference, which every installation has.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamasrv import native
from llamasrv._options import only
from llamasrv.api.options import LLMOptions
from llamasrv.errors import ModelError
from llamasrv.loading import build
from llamasrv.native.context import ComputeOptions
from llamasrv.profiling.client import Json, MeasurementError

Floats = NDArray[np.float32]

PASS_TOKENS = 64
SEQUENCE_TOKENS = 512
CACHE_TYPES = ("q8_0", "q4_0")


class Divergence(NamedTuple):
    """The KL divergence from a reference in nats, and the share of positions with the same likeliest token."""

    mean_kl: float
    max_kl: float
    top_token_agreement: float


def logprobs(context: native.Context, count: int) -> Iterator[Floats]:
    """Yield the log-probabilities after each of the text's first `count` tokens, in sequences of `SEQUENCE_TOKENS`."""
    tokens = context.model.vocab.encode(" ".join(" ".join(topics.values()).split())[: 10 * count])[:count]
    for start in range(0, len(tokens), PASS_TOKENS):
        batch, part, position = native.Batch(context), tokens[start : start + PASS_TOKENS], start % SEQUENCE_TOKENS
        context.truncate(0, position)
        indices = batch.add(part, seq=0, position=position, outputs=len(part))
        context.decode(batch)
        for row in map(context.logits, indices):
            row -= row.max()
            yield row - np.log(np.exp(row).sum(dtype=np.float64)).astype(np.float32)


def divergence(reference: Iterable[Floats], other: Iterable[Floats]) -> Divergence:
    """Compare the log-probabilities of two runs, position by position."""
    divergences, agreements = [], []
    for exact, row in zip(reference, other, strict=True):
        # Some models rule tokens out with a logit of minus infinity.
        possible = ~np.isneginf(exact)
        change = row[possible].astype(np.float64) - exact[possible]
        # With this estimator's terms, which sum to the KL divergence, rounding cannot make a small one negative.
        divergences.append((np.exp(exact[possible], dtype=np.float64) * (np.expm1(change) - change)).sum())
        agreements.append(exact.argmax() == row.argmax())
    if not np.isfinite(divergences).all():
        raise MeasurementError("The model's logits are not finite.")
    return Divergence(float(np.mean(divergences)), float(np.max(divergences)), float(np.mean(agreements)))


def measure(path: Path, settings: LLMOptions, count: int) -> tuple[list[Json], list[str]]:
    """Return a row for llamasrv's kernels and one for each KV cache type, and a note for each that cannot be run."""
    rows: list[Json] = []
    notes = []

    def add_row(subject: str, against: str, result: Divergence) -> None:
        rows.append({"subject": subject, "against": against, "tokens": len(f16), **result._asdict()})

    with _load(path, settings) as model:
        with _context(model, settings) as context:
            f16, has_kernels = list(logprobs(context, count)), context.executor is not None
        pairs = [*((name, name) for name in CACHE_TYPES), (settings["type_k"], settings["type_v"])]
        for keys, values in dict.fromkeys(pair for pair in pairs if pair != ("f16", "f16")):
            subject = f"{keys} KV cache" if keys == values else f"{keys} keys, {values} values"
            try:
                with _context(model, settings, keys, values) as context:
                    add_row(subject, "f16 KV cache", divergence(f16, logprobs(context, count)))
            except (ModelError, MeasurementError) as error:
                notes.append(f"Not measured: {subject}. {error}")
    if not has_kernels:
        return rows, [*notes, "llamasrv's kernels are not measured, as they do not run here with these settings."]
    plain: LLMOptions = {**settings, "own_kernels": False, "repack": None}
    with _load(path, plain) as model, _context(model, plain) as context:
        add_row("llamasrv's kernels", "llama.cpp's kernels", divergence(logprobs(context, count), f16))
    return rows, notes


def _load(path: Path, settings: LLMOptions) -> native.Model:
    sizes: LLMOptions = {**settings, "n_ctx": SEQUENCE_TOKENS, "max_model_len": None, "n_batch": None, "n_parallel": 1}
    return build.load_model(build.plan_alone(path, sizes))


def _context(model: native.Model, settings: LLMOptions, type_k: str = "f16", type_v: str = "f16") -> native.Context:
    fixed = {"n_ctx": SEQUENCE_TOKENS, "n_batch": PASS_TOKENS, "n_seq": 1, "type_k": type_k, "type_v": type_v}
    options: Any = {**only(ComputeOptions, settings), **fixed}
    return model.context(**options)
