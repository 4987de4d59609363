"""Finds the causes of lost time that a user can remove. Each is part of the time of some phase."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean, median

from llamasrv.engine.stats import Step, Work
from llamasrv.profiling.tracing.recording import Recording
from llamasrv.recording.observations import Obstacle

Cause = tuple[float, str, str]
"""Its seconds, a sentence with a field for their share, and advice."""

# From this many tokens, llama.cpp uploads the CPU's weights for a pass. A cache miss of fewer is ignored too.
LONG_PASS = 32
_OBSTACLES = {
    Obstacle.SEED: ("they have a seed", "Without llamasrv's kernels, a seeded request reuses only whole chunks."),
    Obstacle.SCOPE: (
        "their cache_salt, API key or adapter differs",
        "Only requests that agree in those share one.",
    ),
    Obstacle.CACHE_PROMPT: ("they set cache_prompt=False", "Leave that out."),
    Obstacle.NONE: ("the cache no longer had it", "Raise n_ctx or cache_ram."),
}


def causes(recording: Recording, prefill: Mapping[int, tuple[int, float]]) -> list[Cause]:
    """Return all causes. `prefill` has each request's cached tokens, and its seconds for each other prompt token."""
    return [*_cache_misses(recording, prefill), *_other_processes(recording), *_uploads(recording), _drafts(recording)]


def _cache_misses(recording: Recording, prefill: Mapping[int, tuple[int, float]]) -> Iterator[Cause]:
    """Yield what it cost to compute text again that an earlier prompt had: at its start, or after a difference."""
    missed, moved = defaultdict[Obstacle, list[float]](list), []
    for job, (cached, per_token) in prefill.items():
        if likeness := recording.prompts.get(job):
            if likeness.shared - cached >= LONG_PASS:
                missed[likeness.obstacle].append((likeness.shared - cached) * per_token)
            if likeness.repeated >= LONG_PASS and cached < likeness.shared + LONG_PASS:
                moved.append((likeness.shared, likeness.repeated * per_token))
    for obstacle, costs in missed.items():
        reason, advice = _OBSTACLES[obstacle]
        text = f"{len(costs)} of {len(prefill)} prompts start as an earlier one did, but were computed again"
        yield sum(costs), f"{text}, as {reason}. That took {{}}.", advice
    if moved:
        place = f"at token {median(shared for shared, _ in moved):,.0f}"
        text = f"{len(moved)} of {len(prefill)} prompts differ from an earlier one {place}, and then repeat it."
        advice = "Put what all prompts share first, and what changes, such as a time or an id, last."
        yield sum(cost for _, cost in moved), f"{text} Computing that again took {{}}.", advice


def _other_processes(recording: Recording) -> Iterator[Cause]:
    threads = recording.provenance.get("settings", {}).get("n_threads") or 1
    # Even with no core free, a process gets about half of one.
    lost = [passes * max(0, 1 - max(cores.usable - cores.others, 0.5) / threads) for passes, cores in recording.cores]
    if sum(lost) and recording.provenance["backend"] == "CPU":
        taken = sum(part * cores.others for part, (_, cores) in zip(lost, recording.cores, strict=True)) / sum(lost)
        text = f"Other processes took {taken:.1f} of the {recording.cores[0][1].usable} cores while the model ran."
        if taken >= 0.5:
            yield sum(lost), f"{text} That cost about {{}}.", "Pause them, or start them with `nice`."


def _uploads(recording: Recording) -> Iterator[Cause]:
    chunks = [step for step in recording.steps if sum(w.tokens for w in step.work if w.is_prefill) >= LONG_PASS]
    n_prompts = len({work.job for step in chunks for work in step.work if work.is_prefill})
    origin = recording.provenance
    if origin.get("settings", {}).get("n_cpu_moe") and origin["backend"] != "CPU" and len(chunks) > n_prompts:
        text = f"The CPU's experts were uploaded to the GPU for each of {len(chunks)} chunks of {n_prompts} prompt(s)."
        yield sum(step.decode for step in chunks), f"{text} Those passes took {{}}.", "Raise n_batch."


def _drafts(recording: Recording) -> Cause:
    """Return the time that drafting lost, against what steps without drafts took for as many requests at that depth."""
    alike = defaultdict[tuple[int, int], list[Step]](list)
    for step in recording.steps:
        if step.work and all(work.tokens == 1 and not work.is_prefill for work in step.work):
            alike[len(step.work), max(work.position for work in step.work) // 512].append(step)
    lost, works = 0.0, list[Work]()
    for (n_requests, _), steps in alike.items():
        plain = [step.end - step.start - step.draft for step in steps if not any(w.drafted for w in step.work)]
        for step in steps if len(plain) >= 3 else ():
            lost += step.end - step.start - fmean(plain) * sum(work.produced for work in step.work) / n_requests
            works += step.work
    kept = f"{sum(work.accepted for work in works)} of {sum(work.drafted for work in works)} drafted tokens were kept"
    advice = "Pass draft='none', or compare drafters with `llamasrv profile speculative`."
    return lost, f"Drafting cost more than it gave, by {{}}: {kept}.", advice
