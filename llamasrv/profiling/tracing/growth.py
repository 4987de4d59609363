"""What a token costs at each position, and whether any growth is llama.cpp's or ours."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from llamasrv.profiling.recording import Recording
from llamasrv.profiling.timeline import pass_kind

RANGES = 8
BLOCKS = 10
# Student's t for 95% with BLOCKS - 2 degrees of freedom.
T_95 = 2.306
FEWEST_PASSES = 5 * BLOCKS
# A rise counts only if it is both this share of the cost at the start and this many ms.
LEAST_SHARE, LEAST_MS = 0.1, 0.02
MOST_POINTS = 1500
VERDICTS = {
    (False, False): ("flat", "Time per token does not grow with position, beyond noise."),
    (True, False): ("native", "Time per token grows with position, and the growth is llama.cpp's."),
    (False, True): ("ours", "Time per token grows with position, and the growth is llamasrv's."),
    (True, True): ("both", "Time per token grows with position, in llama.cpp and in llamasrv."),
}


class Pass(NamedTuple):
    """A step that held no prompt."""

    position: int
    """The mean over its requests."""
    shape: tuple[int, int]
    """Requests, and tokens computed."""
    produced: int
    native_ms: float
    python_ms: float
    """All that is not the forward pass, the time since the previous step included."""


def decode_passes(recording: Recording) -> list[Pass]:
    passes, previous_end = [], None
    for step in recording.steps:
        produced = sum(part.produced for part in step.work)
        if produced and pass_kind(step) == "decode":
            position = sum(part.position for part in step.work) // len(step.work)
            shape = len(step.work), sum(part.tokens + part.drafted for part in step.work)
            python = step.end - (previous_end or step.start) - step.decode
            passes.append(Pass(position, shape, produced, 1000 * step.decode, 1000 * python))
        previous_end = step.end
    return passes


def per_token(passes: Sequence[Pass]) -> dict[str, Any]:
    """Means, so that stalls count. A pass is shared among all the tokens that came out of it."""
    produced = sum(each.produced for each in passes)
    return {
        "tokens": produced,
        "tokens_per_pass": produced / len(passes),
        "native_ms": sum(each.native_ms for each in passes) / produced,
        "python_ms": sum(each.python_ms for each in passes) / produced,
        "python_median_ms": float(np.median([each.python_ms / each.produced for each in passes])),
    }


def by_position(passes: Sequence[Pass]) -> list[dict[str, Any]]:
    positions = [each.position for each in passes]
    low, high = min(positions, default=0), max(positions, default=0)
    ranges = defaultdict(list)
    for each in sorted(passes):
        ranges[(each.position - low) * RANGES // (high - low + 1)].append(each)
    return [{"first": held[0].position, "last": held[-1].position, **per_token(held)} for held in ranges.values()]


def points(passes: Sequence[Pass]) -> list[tuple[int, float, float]]:
    """An even sample to plot: position, and llama.cpp's and Python's ms per token."""
    sample = passes[:: len(passes) // MOST_POINTS + 1]
    return [(p.position, round(p.native_ms / p.produced, 4), round(p.python_ms / p.produced, 4)) for p in sample]


def growth(passes: Sequence[Pass]) -> dict[str, Any]:
    """Judged on passes of one shape, because batching and drafts change the cost far more than position does."""
    shapes = defaultdict(list)
    for each in sorted(passes):
        shapes[each.shape].append(each)
    usable = [held for held in shapes.values() if len({each.position for each in held}) >= FEWEST_PASSES]
    if not usable:
        summary = f"Too short to judge growth with position: that takes {FEWEST_PASSES} passes of one batch size."
        return {"verdict": "unknown", "summary": summary}
    alike = max(usable, key=lambda held: len(held) * float(np.var([each.position for each in held])))
    table = np.array([(each.position, each.native_ms, each.python_ms) for each in alike])
    medians = np.array([np.median(block, axis=0) for block in np.array_split(table, BLOCKS)])
    first, last = alike[0].position, alike[-1].position
    if not np.ptp(medians[:, 0]):
        return {"verdict": "unknown", "summary": "Nearly all passes are at one position, so growth cannot be judged."}
    native, python = (_rise(medians[:, 0], medians[:, column], first, last) for column in (1, 2))
    verdict, sentence = VERDICTS[native["grows"], python["grows"]]
    summary = (
        f"{sentence} From position {first} to {last}, a pass changes by "
        f"{native['rise_ms']:+.2f} ± {native['margin_ms']:.2f} ms in llama.cpp and "
        f"{python['rise_ms']:+.3f} ± {python['margin_ms']:.3f} ms in Python."
    )
    judged = {"first": first, "last": last, "passes": len(alike), "native": native, "python": python}
    return {"verdict": verdict, "summary": summary, **judged}


def _rise(positions: Any, costs: Any, first: int, last: int) -> dict[str, Any]:
    """A line through the blocks' medians. Neighbouring passes share their noise, so only blocks count as samples."""
    (slope, intercept), covariance = np.polyfit(positions, costs, 1, cov=True)
    start, rise = float(intercept + slope * first), float(slope * (last - first))
    margin = T_95 * float(np.sqrt(covariance[0, 0])) * (last - first)
    grows = rise > margin and rise > max(LEAST_SHARE * start, LEAST_MS)
    return {"start_ms": start, "rise_ms": rise, "margin_ms": margin, "grows": grows}
