"""Runs the default path of this llamasrv and of another revision in turns, so that no stored baseline is needed."""

from __future__ import annotations

import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import geometric_mean

from llamasrv.api.options import LLMOptions
from llamasrv.errors import RequestError
from llamasrv.profiling.bench import tasks
from llamasrv.profiling.gate.blocks import Times
from llamasrv.profiling.gate.layers import call, resumed
from llamasrv.profiling.gate.verdicts import CHECKOUT, DRAFTING, MEAN, REVISION_REFERENCES, STEADY
from llamasrv.profiling.servers import Process

DEFAULT_DEPTH = 1024
_CHECKOUT = Path(__file__).parents[3]


class Revisions(ExitStack):
    """Two processes of `revision`, which is a folder or is known to git, and two of this checkout."""

    def __init__(self, revision: str, model: Path, options: LLMOptions, depth: int) -> None:
        super().__init__()
        with ExitStack() as stack:
            other = Path(revision)
            if not (other / "llamasrv" / "__init__.py").is_file():
                other = _export(revision, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            command = [sys.executable, "-P", str(Path(__file__).with_name("revision_worker.py"))]
            sides = *((name, other) for name in REVISION_REFERENCES), (CHECKOUT, _CHECKOUT), (CHECKOUT, _CHECKOUT)
            self._processes = [
                stack.enter_context(closing(Process(name, command, {"PYTHONPATH": str(folder.absolute())}, piped=True)))
                for name, folder in sides
            ]
            # With the file mapped, all read the same memory, whose placement would otherwise favour one for life.
            options = {"mmap": True, "n_ctx": max(4096, 2 * depth), **options}
            edit = tasks.load(["edit"])[0].prompts[0]
            for process in self._processes:
                self.settings = call(process, {"model": str(model), "options": options, "depth": depth, "edit": edit})
                process.child.suspend()
            self.enter_context(stack.pop_all())

    def steady(self, _layers: set[str]) -> Times:
        """Run one round of the phases without drafts. Their mean shows a loss in all of them soonest."""
        times = {phase: self._measure(phase) for phase in STEADY}
        return times | {MEAN: {name: geometric_mean(one[name] for one in times.values()) for name in times[STEADY[0]]}}

    def drafting(self, _layers: set[str]) -> Times:
        return {DRAFTING: self._measure(DRAFTING)}

    def _measure(self, phase: str) -> dict[str, float]:
        """Run one block on every process in random order. Return the references' times, and one of this checkout's."""
        times, seed = {}, random.getrandbits(48)
        # Drafters and caches change with every block, so a process that missed some would differ by that alone.
        for process in random.sample(self._processes, len(self._processes)):
            with resumed(process):
                times[process] = call(process, [phase, seed])
        return {one.name: times[one] for one in (*self._processes[:2], random.choice(self._processes[2:]))}


def _export(revision: str, folder: Path) -> Path:
    """Write the package as it is at `revision` into `folder`."""
    command = ["git", "-C", str(_CHECKOUT), "archive", "--end-of-options", revision, "llamasrv"]
    archive = subprocess.run(command, capture_output=True, check=False)
    if archive.returncode:
        problem = f"{revision} is neither a checkout's folder nor a revision in {_CHECKOUT}"
        raise RequestError(f"{problem}: {archive.stderr.decode(errors='replace').strip()}", "against_rev")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
