"""Jobs that cannot share a pass take turns: a batch has one LoRA setting, and an image's tile has a batch to itself."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from llamasrv.engine.job import J

# A change of adapter makes llama.cpp plan its buffers again, and encoding a tile takes as long as many tokens.
STEPS_A_TURN = 16
_IMAGES = object()


class Turns:
    def __init__(self) -> None:
        self._lane: Hashable = None
        self._steps_left = 0
        self._clock = 0

    def take(self, running: Sequence[J]) -> list[J]:
        """The jobs of the next pass. A turn goes to the job that has waited longest, and all that can join it."""
        self._clock += 1
        lanes = {job: _IMAGES if job.is_at_image else job.adapter for job in running}
        for job in running:
            job.served_at = job.served_at or self._clock
        if not (self._steps_left and self._lane in lanes.values()):
            self._lane = lanes[min(running, key=lambda job: job.served_at)]
            self._steps_left = 1 if self._lane is _IMAGES else STEPS_A_TURN
        self._steps_left -= 1
        jobs = [job for job in running if lanes[job] == self._lane]
        for job in jobs:
            job.served_at = self._clock + 1
        return jobs[:1] if self._lane is _IMAGES else jobs
