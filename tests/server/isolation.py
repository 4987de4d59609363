"""Installs third-party clients in cached environments, and runs them so that they contact only the test's server."""

import hashlib
import os
import shutil
import socketserver
import subprocess
import sys
import threading
import venv
from contextlib import contextmanager
from pathlib import Path

from source import CACHE

PROGRAMS = Path(__file__).with_name("clients")
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy")


def cached_folder(key, install):
    """Return the folder for `key`, calling `install(folder)` unless that has succeeded before."""
    folder = CACHE / f"clients-{hashlib.sha256(key).hexdigest()[:12]}"
    if not (folder / "ready").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        install(folder)
        (folder / "ready").touch()
    return folder


def python_with(requirements):
    """Return the interpreter of a virtual environment that has the packages listed in the file `requirements`."""

    def install(folder):
        venv.create(folder, symlinks=True, with_pip=True)
        pip = [folder / "bin/python", "-m", "pip"]
        subprocess.run([*pip, "install", "-q", "--no-compile", "-r", requirements], check=True)

    return cached_folder(requirements.read_bytes() + sys.version.encode(), install) / "bin/python"


def node_modules_with(package):
    """Return a `node_modules` folder that has the dependencies listed in the file `package`."""

    def install(folder):
        assert shutil.which("npm"), "These tests need Node.js 18 or later, and npm."
        shutil.copy(package, folder / "package.json")
        quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--no-package-lock"]
        subprocess.run(["npm", "install", *quiet], cwd=folder, check=True)

    return cached_folder(package.read_bytes(), install) / "node_modules"


@contextmanager
def recording_proxy():
    """Run a proxy that forwards nothing. Yields its URL, and a list of the first line that each connection sent."""
    seen = []

    class Record(socketserver.StreamRequestHandler):
        timeout = 5

        def handle(self):
            seen.append(b"")
            seen[-1] = self.rfile.readline(500)

    with socketserver.TCPServer(("127.0.0.1", 0), Record) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", seen
        finally:
            server.shutdown()
            thread.join()


def run_isolated(command, home, variables=None, cwd=None, timeout=600):
    """Run a client and return its output. Fails if the client does, or if it tries to reach another host.

    It inherits no key, proxy or tracing setting of the developer's: only the folder of `node` is added to its PATH.
    """
    node = shutil.which("node")
    path = os.pathsep.join([str(Path(node).parent), os.defpath]) if node else os.defpath
    with recording_proxy() as (proxy, seen):
        environment = {"PATH": path, "HOME": str(home), "DO_NOT_TRACK": "1", **(variables or {})}
        environment |= dict.fromkeys(PROXY_VARIABLES, proxy) | dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1")
        done = subprocess.run(
            command,
            cwd=cwd or home,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    assert seen == [], seen
    assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done.stdout
