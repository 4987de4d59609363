"""Says in plain words what cost a recording's time, the largest cost first, and lists its slowest requests."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from llamasrv.profiling.tracing.causes import causes
from llamasrv.profiling.tracing.recording import Recording

MAX_SLOWEST = 10
# A cost below this share of the time is not worth a finding.
MIN_SHARE = 0.1
# One request stands out if it takes this share of the engine's time, and this many times that of the median one.
OUTLIER_SHARE, OUTLIER_FACTOR = 0.25, 3
# With fewer requests than this in a pass, there is much to gain.
LOW_BATCH = 1.2
# A cause that the user can remove is worth a finding from this share.
MIN_CAUSE_SHARE = 0.03
_OVERHEADS = {
    "sampling": ("Sampling", "A grammar, logprobs, DRY, top_k=0 or a logits_processor makes each token cost more."),
    "drafting": ("Proposing draft tokens", "Compare the drafters with `llamasrv profile speculative`."),
    "importing llamasrv": ("Importing llamasrv", "Each process pays that once. A running server spares short ones."),
    "your program": ("Your program's own work and waiting", "`llamasrv profile flame -- COMMAND` shows what it is."),
    "other models": ("Other models", "Give their recordings to --recording."),
    "remainder": ("Waiting between steps", "Other threads of this process hold the GIL. See `llamasrv profile flame`."),
}


@dataclass
class RequestSummary:
    """One request's tokens and times. Times are in seconds, and `prefill` and `decode` are its shares of the passes."""

    id: int
    arrived: float
    started: float
    cached_tokens: int
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_token: float | None = None
    ended: float = 0
    prefill: float = 0
    decode: float = 0

    def row(self) -> dict[str, Any]:
        return {
            "request": self.id,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "output_tokens": self.output_tokens,
            "queue_ms": 1000 * (self.started - self.arrived),
            "first_token_ms": self.first_token and 1000 * (self.first_token - self.arrived),
            "total_ms": 1000 * (self.ended - self.arrived),
        }


class Finding(NamedTuple):
    """A cost in seconds, what it was, and what to do about it."""

    seconds: float
    text: str
    advice: str


class Program(NamedTuple):
    """A traced program's run: its seconds, those spent on llamasrv outside the engine, and its loads of the model."""

    seconds: float
    besides: Mapping[str, float]
    loads: int


def requests_of(recording: Recording) -> list[RequestSummary]:
    """Return the requests whose start the recording has, in the order in which they started."""
    found: dict[int, RequestSummary] = {}
    for step in recording.steps:
        n_computed = sum(work.tokens + work.drafted for work in step.work) or 1
        for work in step.work:
            if work.is_prefill and work.job not in found:
                found[work.job] = RequestSummary(work.job, min(work.arrived, step.start), step.start, work.position)
            if request := found.get(work.job):
                seconds = step.decode * (work.tokens + work.drafted) / n_computed
                if request.first_token is None:
                    request.prompt_tokens = work.position + work.tokens
                    request.prefill += seconds
                    request.first_token = step.end if work.produced else None
                else:
                    request.decode += seconds
                request.output_tokens += work.produced
                request.ended = step.end
    return list(found.values())


def slowest(requests: Sequence[RequestSummary]) -> list[dict[str, Any]]:
    """Return a row for each of the requests that took longest, from arrival to last token."""
    return [one.row() for one in sorted(requests, key=lambda one: one.arrived - one.ended)[:MAX_SLOWEST]]


def findings(
    recording: Recording, requests: Sequence[RequestSummary], phases: Mapping[str, float], loads: int
) -> list[dict[str, Any]]:
    """Return the findings, by cost. Shares are of the sum of `phases`."""
    total, busy = sum(phases.values()) or 1, sum(step.end - step.start for step in recording.steps)
    found = [*_about_prompts(requests, busy, total), *_about_replies(recording, requests, busy, total)]
    loading = ("Loading the model", "A running server would load it once for all runs.")
    if loads > 1:
        loading = (f"Your program loaded the model {loads} times, which", "Keep one LLM for all calls.")
    for phase, (subject, advice) in (_OVERHEADS | {"loading": loading}).items():
        seconds = phases.get(phase, 0)
        found.append(Finding(seconds, f"{subject} took {seconds / total:.0%} of the time.", advice))
    kept = [one for one in found if one.seconds >= MIN_SHARE * total] or [max(found)]
    prefill = {
        one.id: (one.cached_tokens, one.prefill / max(1, one.prompt_tokens - one.cached_tokens)) for one in requests
    }
    for seconds, text, advice in causes(recording, prefill):
        if seconds >= MIN_CAUSE_SHARE * total:
            kept.append(Finding(seconds, text.format(f"{seconds / total:.0%} of the time"), advice))
    return [{"ms": 1000 * one.seconds, "text": one.text, "advice": one.advice} for one in sorted(kept, reverse=True)]


def _outlier(requests: Sequence[RequestSummary], part: str, busy: float) -> RequestSummary | None:
    """Return the request whose `part` of the time stands out from that of the others, if one does."""
    if len(requests) < 2:
        return None
    *others, top = sorted(requests, key=lambda one: getattr(one, part))
    typical = median(getattr(one, part) for one in others)
    return top if getattr(top, part) >= max(OUTLIER_SHARE * busy, OUTLIER_FACTOR * typical) else None


def _about_prompts(requests: Sequence[RequestSummary], busy: float, total: float) -> Iterator[Finding]:
    outlier = _outlier(requests, "prefill", busy)
    # A long first prompt that later ones reuse is the cache at work, but it is still where the time went.
    if outlier:
        text = f"One {outlier.prompt_tokens:,}-token prompt took {outlier.prefill / total:.0%} of the time"
        yield Finding(outlier.prefill, f"{text} (request {outlier.id}).", "Shorten it, or send less of its context.")
    rest = [one for one in requests if one is not outlier]
    seconds, n_tokens = sum(one.prefill for one in rest), sum(one.prompt_tokens for one in rest)
    if not n_tokens:
        return
    cached_share = sum(one.cached_tokens for one in rest) / n_tokens
    text = f"Prompts took {seconds / total:.0%} of the time: {n_tokens:,} tokens, {cached_share:.0%} of them cached."
    yield Finding(seconds, text, "Shorter prompts, a smaller model or a GPU would help.")


def _about_replies(
    recording: Recording, requests: Sequence[RequestSummary], busy: float, total: float
) -> Iterator[Finding]:
    if outlier := _outlier(requests, "decode", busy):
        text = f"One reply of {outlier.output_tokens:,} tokens took {outlier.decode / total:.0%} of the time"
        yield Finding(outlier.decode, f"{text} (request {outlier.id}).", "Set max_tokens or a reasoning budget.")
    rest = [one for one in requests if one is not outlier]
    seconds, n_tokens = sum(one.decode for one in rest), sum(one.output_tokens for one in rest)
    batch = sum(len(step.work) for step in recording.steps) / len(recording.steps)
    text = f"Generating {n_tokens:,} tokens took {seconds / total:.0%} of the time"
    if len(rest) > 2 and batch < LOW_BATCH:
        advice = (
            "Requests that run together share each pass. Use llm.batch, threads or async where they are independent."
        )
        yield Finding(seconds, f"{text}, for {len(rest):,} requests that ran one at a time.", advice)
    elif n_tokens:
        yield Finding(seconds, f"{text}.", "Shorter replies, a smaller quantization or a draft model would help.")
    if requests and (wait := sum(one.started - one.arrived for one in requests) / len(requests)):
        text = f"Requests waited {wait:.2f} s on average before their prompt was started."
        yield Finding(wait, text, "They queued for a slot or behind other prompts. See n_parallel and n_ctx.")
