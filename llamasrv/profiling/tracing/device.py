"""How long a GPU waited for the host during a recording, and the memory that was in use on it."""

from __future__ import annotations

from llamasrv.profiling.documents import Document
from llamasrv.profiling.tracing.recording import Recording


def summary(recording: Recording, busy: float) -> Document | None:
    """Return the GPU's figures for the `busy` seconds in which there were requests, or None if no GPU was used.

    Between forward passes a GPU has nothing to do. It also waits for the first part of each launch, which llama.cpp
    does not time. So its idle time lies between `idle_ms` and that plus `launch_ms`.
    """
    if recording.provenance["backend"] == "CPU":
        return None
    idle = busy - sum(step.decode for step in recording.steps)
    figures = {
        "idle_ms": 1000 * idle,
        "idle_share": idle / busy,
        "launch_ms": 1000 * recording.launch,
        "overlap_ms": 1000 * recording.overlap,
        "memory": [
            {"device": name, "peak_used_bytes": used, "total_bytes": total}
            for name, (used, total) in recording.gpu_memory.items()
        ],
    }
    return {**figures, "summary": _describe(figures)}


def _describe(device: Document) -> str:
    idle = f"{device['idle_ms']:.0f} ms, {device['idle_share']:.1%} of the time"
    text = f"The GPU sat idle between forward passes for {idle}."
    if device["launch_ms"]:
        text += (
            f" Launching passes took {device['launch_ms']:.0f} ms, and"
            f" {device['overlap_ms']:.0f} ms of the host's work overlapped them."
        )
    for gpu in device["memory"]:
        used, total = gpu["peak_used_bytes"] / 2**30, gpu["total_bytes"] / 2**30
        text += f" {gpu['device']} had up to {used:.1f} of {total:.1f} GiB in use."
    return text
