"""Compiles all of llamasrv's C files ahead of time, for a platform wheel or an image that has no compiler."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llamasrv.native.bench import reference_loop
from llamasrv.native.devices import machine
from llamasrv.native.kernels import build, weight_copies
from llamasrv.native.runtime.compiler import Program
from llamasrv.native.sampling import parallel_sampler
from llamasrv.native.speculative import recycling

PACKAGE = Path(__file__).parents[2]


def precompile(package: Path = PACKAGE) -> list[Path]:
    """Put each library beside its source in `package`, which is the llamasrv folder or a copy. Returns their paths."""
    programs = [parallel_sampler.PROGRAM, recycling.PROGRAM, reference_loop.PROGRAM, weight_copies.PROGRAM]
    programs += [program for name in build.platform_builds() for program in build.programs(name)]
    folders = [package / program.source.parent.relative_to(PACKAGE) for program in programs]
    with ThreadPoolExecutor(machine.usable_cores()) as pool:
        return list(pool.map(Program.compile_into, programs, folders))
