"""`ggml-rpc-server` processes on the loopback address."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from llamasrv.profiling.servers import free_port
from tests.support.servers import eventually


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def worker(folder):
    """Yields the process, with its HOST:PORT as `.endpoint`."""
    port = free_port()
    command = [folder / "ggml-rpc-server", "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: _listens(port))
            process.endpoint = f"127.0.0.1:{port}"
            yield process
        finally:
            process.kill()


@contextmanager
def two_workers(folder):
    """Yields the value of `rpc`, and the processes."""
    with ExitStack() as stack:
        processes = [stack.enter_context(worker(folder)) for _ in range(2)]
        yield ",".join(process.endpoint for process in processes), processes


def python(build, *arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | build, capture_output=True, text=True, timeout=280)
