"""Servers for tests: on a thread, in front of a model that the test holds, or as users start them."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager

import uvicorn

from llamasrv.native._options import checked
from llamasrv.server.app import create_app
from llamasrv.server.run import listen
from llamasrv.server.served import Served
from llamasrv.server.settings import ServerOptions


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


@contextmanager
def serving(model, **options):
    options = checked(ServerOptions, {"model": "test/model", **options})
    with _running(Served(options, model), options) as url:
        yield url


@contextmanager
def hosting(**options):
    """A server that loads its own models. Yields its `Served`, with the address as `.url`."""
    options = checked(ServerOptions, options)
    with closing(Served(options)) as served, _running(served, options) as served.url:
        yield served


@contextmanager
def _running(served, options):
    server = uvicorn.Server(uvicorn.Config(create_app(served, options), log_level="warning"))
    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started)
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def server_process(*flags, env=None):
    """Yields the process, with its address as `.url` and a function `.log()`."""
    with tempfile.NamedTemporaryFile("r") as log:
        command = [sys.executable, "-m", "llamasrv.server", "--port", "0", *map(str, flags)]
        with open(log.name, "a") as sink:  # noqa: PTH123
            process = subprocess.Popen(command, stdout=sink, stderr=sink, env={**os.environ, **(env or {})})
        process.log = lambda: log.seek(0) or log.read()
        try:
            eventually(lambda: "serving at" in process.log() or process.poll() is not None)
            assert process.poll() is None, process.log()
            process.url = re.search(r"serving at (https?://[^/]+)", process.log())[1]
            yield process
        finally:
            process.kill()
            process.wait()
