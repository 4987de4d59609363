import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "profiling" / "soak.py"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_short_soak_passes(model_path):
    command = [sys.executable, SCRIPT, "--minutes", "4", "--model", model_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
