"""Runs a program in a process of its own."""

import os
import subprocess
import sys
import textwrap


def run_script(path, body, **env):
    script = f"import os, sys\nfrom llamasrv import *\npath = {str(path)!r}\n" + textwrap.dedent(body)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | env)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()
