"""On a terminal, the converter's gigabytes are installed only after a yes."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
from llamasrv.models.convert import upstream
upstream._run = lambda *_: print("installing")
upstream._environment()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminals")
@pytest.mark.parametrize(("answer", "installs"), [(b"n\n", False), (b"\x04", False), (b"y\n", True), (None, True)])
def test_a_terminal_is_asked_first(tmp_path, answer, installs):
    ours, theirs = os.openpty()
    os.write(ours, answer or b"")
    streams = {"stdin": theirs if answer else subprocess.DEVNULL, "stderr": theirs, "stdout": subprocess.PIPE}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env={**os.environ, "LLAMASRV_CACHE_DIR": str(tmp_path)}, **streams
    )
    os.close(ours)
    os.close(theirs)
    assert (b"installing" in done.stdout, done.returncode == 0) == (installs, installs)
