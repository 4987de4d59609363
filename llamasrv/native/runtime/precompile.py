"""Compiles all of llamasrv's C files ahead of time, for a platform wheel or an image that has no compiler."""

from __future__ import annotations

from pathlib import Path

from llamasrv.native.bench import reference_loop
from llamasrv.native.kernels import build
from llamasrv.native.sampling import parallel_sampler
from llamasrv.native.speculative import recycling

PACKAGE = Path(__file__).parents[2]


def precompile(package: Path = PACKAGE) -> list[Path]:
    """Put each library beside its source in `package`, which is the llamasrv folder or a copy. Returns their paths."""
    programs = [parallel_sampler.PROGRAM, recycling.PROGRAM, reference_loop.PROGRAM]
    programs += map(build.program, build.platform_builds())
    return [program.compile_into(package / program.source.parent.relative_to(PACKAGE)) for program in programs]
