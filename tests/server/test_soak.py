import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "profiling" / "soak.py"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_short_soak_passes(tiny):
    # A tiny model serves requests far faster. Its KV state is small too, so the host cache must be, to fill in warm-up.
    command = [sys.executable, SCRIPT, "--minutes", "1", "--model", tiny(), "--cache-ram", "1"]
    command += ["--neighbour-seconds", "3"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" of /health, ") == 7
