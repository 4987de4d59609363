"""Measures the time per token by context position, and tells whether any growth is in llama.cpp or in llamasrv."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from llamasrv.profiling.tracing.recording import Recording
from llamasrv.profiling.tracing.timeline import pass_kind

RANGES = 8
BLOCKS = 10
# Student's t for 95% with BLOCKS - 2 degrees of freedom.
T_95 = 2.306
MIN_PASSES = 5 * BLOCKS
# A rise counts only if it is both this share of the cost at the start and this many ms.
MIN_SHARE, MIN_MS = 0.1, 0.02
MAX_POINTS = 1500
VERDICTS = {
    (False, False): ("flat", "Time per token does not grow with position, beyond noise."),
    (True, False): ("native", "Time per token grows with position, and the growth is llama.cpp's."),
    (False, True): ("ours", "Time per token grows with position, and the growth is llamasrv's."),
    (True, True): ("both", "Time per token grows with position, in llama.cpp and in llamasrv."),
}


class DecodePass(NamedTuple):
    """A step that only decoded."""

    position: int
    """The mean over its requests."""
    shape: tuple[int, int]
    """Requests, and tokens computed."""
    produced: int
    native_ms: float
    python_ms: float
    """Time outside the forward pass, including the time since the previous step."""


def decode_passes(recording: Recording) -> list[DecodePass]:
    """Return the steps that had no prefill and produced tokens."""
    passes, previous_end = [], None
    for step in recording.steps:
        produced = sum(part.produced for part in step.work)
        if produced and pass_kind(step) == "decode":
            position = sum(part.position for part in step.work) // len(step.work)
            shape = len(step.work), sum(part.tokens + part.drafted for part in step.work)
            python = step.end - (previous_end or step.start) - step.decode
            passes.append(DecodePass(position, shape, produced, 1000 * step.decode, 1000 * python))
        previous_end = step.end
    return passes


def per_token(passes: Sequence[DecodePass]) -> dict[str, Any]:
    """Return the mean costs per token, so that stalls count. A pass is shared among the tokens that it produced."""
    produced = sum(each.produced for each in passes)
    return {
        "tokens": produced,
        "tokens_per_pass": produced / len(passes),
        "native_ms": sum(each.native_ms for each in passes) / produced,
        "python_ms": sum(each.python_ms for each in passes) / produced,
        "python_median_ms": float(np.median([each.python_ms / each.produced for each in passes])),
    }


def by_position(passes: Sequence[DecodePass]) -> list[dict[str, Any]]:
    """Return `per_token` for each of `RANGES` equal ranges of positions."""
    positions = [each.position for each in passes]
    low, high = min(positions, default=0), max(positions, default=0)
    ranges = defaultdict(list)
    for each in sorted(passes):
        ranges[(each.position - low) * RANGES // (high - low + 1)].append(each)
    return [{"first": group[0].position, "last": group[-1].position, **per_token(group)} for group in ranges.values()]


def points(passes: Sequence[DecodePass]) -> list[tuple[int, float, float]]:
    """Return an even sample to plot: position, and llama.cpp's and Python's ms per token."""
    sample = passes[:: len(passes) // MAX_POINTS + 1]
    return [(p.position, round(p.native_ms / p.produced, 4), round(p.python_ms / p.produced, 4)) for p in sample]


def growth(passes: Sequence[DecodePass]) -> dict[str, Any]:
    """Decide whether the time per token grows with position.

    Only passes of one shape are compared, because batching and drafts change the cost far more than position does.
    """
    shapes = defaultdict(list)
    for each in sorted(passes):
        shapes[each.shape].append(each)
    usable = [group for group in shapes.values() if len({each.position for each in group}) >= MIN_PASSES]
    if not usable:
        summary = f"Too short to judge growth with position: that takes {MIN_PASSES} passes of one batch size."
        return {"verdict": "unknown", "summary": summary}
    same_shape = max(usable, key=lambda group: len(group) * float(np.var([each.position for each in group])))
    table = np.array([(each.position, each.native_ms, each.python_ms) for each in same_shape])
    medians = np.array([np.median(block, axis=0) for block in np.array_split(table, BLOCKS)])
    first, last = same_shape[0].position, same_shape[-1].position
    if not np.ptp(medians[:, 0]):
        return {"verdict": "unknown", "summary": "Nearly all passes are at one position, so growth cannot be judged."}
    native, python = (_fit_growth(medians[:, 0], medians[:, column], first, last) for column in (1, 2))
    verdict, sentence = VERDICTS[native["grows"], python["grows"]]
    summary = (
        f"{sentence} From position {first} to {last}, a pass changes by "
        f"{native['rise_ms']:+.2f} ± {native['margin_ms']:.2f} ms in llama.cpp and "
        f"{python['rise_ms']:+.3f} ± {python['margin_ms']:.3f} ms in Python."
    )
    judged = {"first": first, "last": last, "passes": len(same_shape), "native": native, "python": python}
    return {"verdict": verdict, "summary": summary, **judged}


def _fit_growth(positions: Any, costs: Any, first: int, last: int) -> dict[str, Any]:
    """Fit a line through the blocks' medians. Neighbouring passes share noise, so only blocks are samples."""
    (slope, intercept), covariance = np.polyfit(positions, costs, 1, cov=True)
    start, rise = float(intercept + slope * first), float(slope * (last - first))
    margin = T_95 * float(np.sqrt(covariance[0, 0])) * (last - first)
    grows = rise > margin and rise > max(MIN_SHARE * start, MIN_MS)
    return {"start_ms": start, "rise_ms": rise, "margin_ms": margin, "grows": grows}
