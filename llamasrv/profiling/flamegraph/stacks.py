"""Parses py-spy's stacks, classifies their time, and compares two recordings."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from llamasrv.profiling.schemas import Stack

KINDS = ("llama.cpp", "Python", "waiting")
ENGINE = "llamasrv-engine"
ENGINE_FRAME = re.compile(r"\b_run \(.*engine[/\\]core\.py\)$")
# Our own kernels are part of the forward pass. Saved profiles may call their library `dispatch` or `takeover`.
LLAMA_FRAME = re.compile(r"\((lib)?(llama|ggml|mtmd|gemm_panel|dispatch|takeover)[\w.-]*\.(so[.\d]*|dll|dylib)\)$")
PYTHON_FRAME = re.compile(r"\.py\)$|\(<.*>\)$")
WAIT_FRAME = re.compile(
    r"_*(PyThread_acquire_lock|lock_PyThread_acquire|PyMutex_Lock|PyParkingLot_Park|PySemaphore_Wait|take_gil"
    r"|pthread_cond_(timed|clock)?wait|sem_(timed|clock)?wait|futex|epoll_p?wait|p?poll\b|p?select\b|time_sleep"
    r"|(clock_)?nanosleep|wait(4|pid)\b|(libc_)?(read|recv|recvfrom|accept4?)\b|N?t?WaitFor|NtDelayExecution)"
)
# The glue between Python and C says nothing, and would add six frames to every stack.
GLUE_FRAME = re.compile(r"\((libffi[^)]*|_ctypes[^)]*|callproc\.c)\)$|^(thread_run|(Thread\.)?_bootstrap\w*) \(")
# A thread that waits in one of these files waits for another thread.
PARKED_FRAME = re.compile(r"\((.*[/\\])?(threading\.py|queue\.py|futures[/\\]\w+\.py|llamasrv[/\\].*)\)$")
EVENT_LOOP_FRAME = re.compile(r"asyncio[/\\](base_events|runners)\.py\)$")
SERVER_FRAME = re.compile(r"llamasrv[/\\]server[/\\]run\.py\)$")
UNNAMED_OPENMP = re.compile(r"0x\w+ (\(lib[gi]?omp[^)]*\))")
BUILD_DIGEST = re.compile(r"-[0-9a-f]{16}(?=\.so\)$)")
THREAD = re.compile(r"thread \((\w+)\)(?:: (.*))?")


def parse(folded: str) -> list[Stack]:
    """Parse the output of `py-spy record --format raw --threads --nolineno`."""
    counts: Counter[tuple[str, ...]] = Counter()
    for line in folded.splitlines():
        path, _, samples = line.rpartition(" ")
        root, *frames = path.split(";")
        if thread := THREAD.fullmatch(root):
            is_engine = any(map(ENGINE_FRAME.search, frames))
            counts[ENGINE if is_engine else thread[2] or "unnamed", *_clean_frames(frames)] += int(samples)
    return [{"thread": path[0], "frames": list(path[1:]), "samples": count} for path, count in sorted(counts.items())]


def _clean_frames(frames: Sequence[str]) -> list[str]:
    """Drop glue frames, and what differs from run to run: bare addresses, and the digests in our libraries' names."""
    kept = [BUILD_DIGEST.sub("", frame) for frame in frames if not (frame.startswith("0x") or GLUE_FRAME.search(frame))]
    # OpenMP's spinning has no symbol either, and is the sign of too many threads.
    if frames and (spinning := UNNAMED_OPENMP.fullmatch(frames[-1])):
        kept.append(f"OpenMP {spinning[1]}")
    return kept


def kind(frames: Sequence[str]) -> str:
    """Classify a stack as one of `KINDS`, by the native frames under the last Python one.

    Waiting inside llama.cpp, as at a barrier, counts as llama.cpp.
    """
    is_waiting = False
    for frame in reversed(frames):
        if PYTHON_FRAME.search(frame):
            break
        if LLAMA_FRAME.search(frame):
            return "llama.cpp"
        is_waiting = is_waiting or bool(WAIT_FRAME.match(frame))
    return "waiting" if is_waiting else "Python"


def without_idle_threads(stacks: Sequence[Stack]) -> list[Stack]:
    """Drop the waiting of threads that are parked or wait for another, which would outweigh all the work.

    A program's own waiting, as for the network, stays. Of a process that only waited, all is kept.
    """
    kept = [stack for stack in stacks if not _is_idle(stack)]
    # An event loop also waits for the engine, whose time is counted already.
    in_engine = total(stack for stack in kept if stack["thread"] == ENGINE)
    for index, stack in enumerate(kept):
        if kind(stack["frames"]) == "waiting" and any(map(EVENT_LOOP_FRAME.search, stack["frames"][-6:])):
            overlap = min(in_engine, stack["samples"])
            kept[index], in_engine = {**stack, "samples": stack["samples"] - overlap}, in_engine - overlap
    return [stack for stack in kept if stack["samples"]] or list(stacks)


def _is_idle(stack: Stack) -> bool:
    if kind(frames := stack["frames"]) != "waiting":
        return False
    if stack["thread"] == ENGINE:
        return any("_wait_for_command (" in frame for frame in frames)
    innermost = next(filter(PYTHON_FRAME.search, reversed(frames)), None)
    return not innermost or bool(PARKED_FRAME.search(innermost)) or any(map(SERVER_FRAME.search, frames))


def total(stacks: Iterable[Stack]) -> int:
    return sum(stack["samples"] for stack in stacks)


def shares(stacks: Sequence[Stack]) -> dict[str, float]:
    """Return the share of the samples that each of `KINDS` has."""
    return {name: total(s for s in stacks if kind(s["frames"]) == name) / total(stacks) for name in KINDS}


def self_shares(stacks: Sequence[Stack]) -> dict[str, float]:
    """Return the share of samples in which each function was the innermost, largest first."""
    counts: Counter[str] = Counter()
    for stack in stacks:
        counts[(stack["frames"] or [stack["thread"]])[-1]] += stack["samples"]
    all_samples = total(stacks)
    return {name: count / all_samples for name, count in counts.most_common()}


def prefix_counts(stacks: Sequence[Stack], max_depth: int) -> Counter[tuple[str, ...]]:
    """Count the samples under each prefix of the stacks, which starts with the thread. Callers precede callees."""
    counts: Counter[tuple[str, ...]] = Counter()
    for stack in stacks:
        path = (stack["thread"], *stack["frames"])[:max_depth]
        for depth in range(len(path)):
            counts[path[: depth + 1]] += stack["samples"]
    return counts


def changes(before: dict[str, float], after: dict[str, float]) -> list[dict[str, Any]]:
    """Return the change in each share, largest first, whether up or down."""
    pairs = {name: (before.get(name, 0.0), after.get(name, 0.0)) for name in before | after}
    rows: list[dict[str, Any]] = [
        {"name": name, "before": old, "after": new, "change": new - old} for name, (old, new) in pairs.items()
    ]
    return sorted(rows, key=lambda row: -abs(row["change"]))


def speedscope(stacks: Sequence[Stack], rate: int) -> dict[str, Any]:
    """Return a speedscope profile for each thread. Equal stacks are merged, so their order in time means nothing."""
    names = dict.fromkeys(frame for stack in stacks for frame in stack["frames"])
    numbers = {name: number for number, name in enumerate(names)}
    profiles = []
    for thread in dict.fromkeys(stack["thread"] for stack in stacks):
        thread_stacks = [stack for stack in stacks if stack["thread"] == thread]
        profiles.append(
            {
                "type": "sampled",
                "name": thread,
                "unit": "seconds",
                "startValue": 0,
                "endValue": total(thread_stacks) / rate,
                "samples": [[numbers[frame] for frame in stack["frames"]] for stack in thread_stacks],
                "weights": [stack["samples"] / rate for stack in thread_stacks],
            }
        )
    return {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": "llamasrv",
        "shared": {"frames": [{"name": name} for name in names]},
        "profiles": sorted(profiles, key=lambda profile: profile["name"] != ENGINE),
    }
