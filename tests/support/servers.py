"""Starts servers for tests: on a thread of this process, or as a subprocess as users do."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager

import uvicorn

from llamasrv._options import checked
from llamasrv.server.app import create_app
from llamasrv.server.http.connection import GuardedConnection
from llamasrv.server.registry.model_registry import ModelRegistry
from llamasrv.server.run import listen
from llamasrv.server.settings import ServerOptions


def eventually(condition, seconds=60):
    """Poll `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


@contextmanager
def serving(model, **options):
    """Serve an `LLM` or `Embedder` that the test has loaded, on a thread. Yields the URL."""
    options = checked(ServerOptions, {"model": "test/model", **options})
    with _running(ModelRegistry(options, model), options) as url:
        yield url


@contextmanager
def hosting(**options):
    """Run a server that loads its own models, on a thread. Yields its `ModelRegistry`, with the URL as `.url`."""
    options = checked(ServerOptions, options)
    with closing(ModelRegistry(options)) as registry, _running(registry, options) as registry.url:
        yield registry


@contextmanager
def _running(registry, options):
    connection = {"http": GuardedConnection, "timeout_keep_alive": options["client_timeout"]}
    server = uvicorn.Server(uvicorn.Config(create_app(registry, options), log_level="warning", **connection))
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
    """Run `llamasrv serve` as a subprocess. Yields the process, with its URL as `.url` and a function `.log()`."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", errors="replace") as log:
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
