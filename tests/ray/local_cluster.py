"""Starts a one-node Ray cluster that talks to nothing outside this machine, to test or measure replicas on."""

from __future__ import annotations

import secrets
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from llamasrv.profiling.client import Client
from llamasrv.profiling.servers import Process, free_port

PROGRAMS = Path(sys.executable).parent


@dataclass(frozen=True)
class Cluster:
    """A running cluster."""

    url: str
    """The URL of Ray's proxy."""
    address: str
    folder: Path
    variables: dict[str, str]
    head: Process

    def processes(self, deployment: str, application: str = "default") -> list[psutil.Process]:
        """Return the processes of a deployment's replicas."""
        found = []
        for process in self.head.child.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if " ".join(process.cmdline()).startswith(f"ray::ServeReplica:{application}:{deployment}"):
                    found.append(process)
        return found

    def serve(self, *arguments: str) -> Process:
        """Start `serve run` against this cluster."""
        return Process("serve", [str(PROGRAMS / "serve"), "run", "--address", self.address, *arguments], self.variables)


def private_variables(home: Path) -> dict[str, str]:
    """Prepare `home`, and return the environment variables that keep Ray inside it and off the network."""
    # Ray asks three clouds' metadata services where it is, even with no dashboard and no usage statistics,
    # unless it finds this file of its cluster launcher.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray reports even that they are off. This is no address, so no socket is opened for it.
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # On Linux too, despite its name. Else Ray aims a socket at 8.8.8.8 to learn its address, and listens there.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray's default of 15 lets anything else on the machine starve the replicas.
        "RAY_worker_niceness": "0",
        "RAY_TMPDIR": str(home),
        "HF_HUB_OFFLINE": "1",
    }


@contextmanager
def cluster(cpus: int, application: Mapping[str, Any]) -> Iterator[Cluster]:
    """Runs one application of a Serve config. The cluster has a home of its own, so name the model by its path."""
    # Ray puts Unix sockets here, whose paths may have only about 100 characters.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as name:
        folder, gcs_port, port = Path(name), free_port(), free_port()
        variables = private_variables(folder)
        start = [str(PROGRAMS / "ray"), "start", "--head", "--block", "--include-dashboard=false"]
        start += ["--node-ip-address=127.0.0.1", f"--port={gcs_port}", f"--num-cpus={cpus}", "--num-gpus=0"]
        start += [f"--object-store-memory={256 * 2**20}", "--min-worker-port=0", "--max-worker-port=0"]
        start += ["--dashboard-agent-listen-port=0", f"--ray-client-server-port={free_port()}"]
        config = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [dict(application)]}
        (folder / "serve.yaml").write_text(yaml.safe_dump(config))
        # Closing it ends its own descendants, where `ray stop` would end every cluster on the machine.
        with closing(Process("Ray", start, variables)) as head:
            head.wait_until((folder / "ray" / "ray_current_cluster").exists)
            running = Cluster(f"http://127.0.0.1:{port}", f"127.0.0.1:{gcs_port}", folder, variables, head)
            with closing(running.serve(str(folder / "serve.yaml"))) as driver:
                driver.wait_until(Client(running.url + application.get("route_prefix", "")).is_healthy)
                yield running
