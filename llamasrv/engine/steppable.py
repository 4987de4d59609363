"""What the engine's thread drives: anything that runs steps over its sequences."""

from __future__ import annotations

from collections import abc
from typing import Protocol

from llamasrv.engine.sequence import Sequence
from llamasrv.engine.spec.controller import SpeculationController
from llamasrv.engine.stats import EngineStats, Step
from llamasrv.native import Context


class Steppable(Protocol):
    """`Stepper` for causal models, and `DiffusionStepper`. Only `stats` may be called from another thread."""

    context: Context
    n_seq: int
    """How many sequences it runs at once."""
    speculation: SpeculationController | None

    @property
    def is_idle(self) -> bool: ...

    @property
    def running(self) -> abc.Collection[Sequence]: ...

    def warm_up(self) -> None:
        """Do what would otherwise delay the first request."""

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence, *, is_damaged: bool = False) -> None:
        """Forget a sequence. If it `is_damaged`, nothing that was computed for it may be used again."""

    def step(self, start: float) -> Step | None:
        """Run one forward pass and send its outputs. Returns None if none succeeded."""

    def after_last_step(self) -> None:
        """Do brief work that can wait until no sequence does."""

    def stats(self) -> EngineStats: ...
