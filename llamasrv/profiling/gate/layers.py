"""Starts a process for each benchmarked layer, and runs requests on one while all the others are suspended."""

from __future__ import annotations

import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from llamasrv._options import checked
from llamasrv.api.options import LLMOptions
from llamasrv.errors import RequestError
from llamasrv.native.kernels import build
from llamasrv.native.model import model_options
from llamasrv.native.sampling.options import SamplingOptions
from llamasrv.profiling.client import Client, Json, MeasurementError
from llamasrv.profiling.gate.verdicts import KERNELS
from llamasrv.profiling.gate.worker import BIAS, Arrivals, Request, Runner
from llamasrv.profiling.servers import Process, free_port, llama_server_command, serving

WORKERS = ("native", "control", "low-level", "llm", "http", KERNELS)
WORKER = "import sys; from llamasrv.profiling.gate.worker import main; main(sys.argv[1])"
# A server that we did not start cannot be suspended, so its threads get this long to stop spinning.
SPIN_DOWN_SECONDS = 0.05


class Timing(NamedTuple):
    """The seconds that one request took. A layer with no meter has only the first two fields."""

    first_token: float
    wall: float
    forward: float | None = None
    """Time inside `llama_process`."""
    own: float | None = None
    """Time outside forward passes, plus the CPU time of the other Python threads."""


@dataclass
class Layer:
    """One benchmarked way to generate, such as the native loop or the HTTP server."""

    name: str
    run: Runner
    process: Process | None
    is_metered: bool = False

    def block(self, requests: Sequence[Request]) -> list[Timing]:
        """Run the requests one after another, check their tokens, and return their timings."""
        with resumed(self.process):
            readings, outputs = [self._read_meter()], []
            for request in requests:
                outputs.append(self.run(request))
                readings.append(self._read_meter())
        for request, arrivals in zip(requests, outputs, strict=True):
            if [token for _, tokens in arrivals for token in tokens] != [request.token] * request.length:
                raise MeasurementError(
                    f"{self.name} did not give the tokens that it was asked for, so its time says nothing. "
                    "It must run the same model, and honour logit_bias and max_tokens."
                )
        return [_timing(arrivals, *pair) for arrivals, pair in zip(outputs, pairwise(readings), strict=True)]

    def _read_meter(self) -> list[float] | None:
        return call(self.process, None) if self.process and self.is_metered else None


@contextmanager
def resumed(process: Process | None) -> Iterator[None]:
    """Let a process run meanwhile, then suspend it, as its compute threads would spin on and slow the next one."""
    if process is None:
        yield
        time.sleep(SPIN_DOWN_SECONDS)
        return
    try:
        process.child.resume()
        yield
        process.child.suspend()
    except psutil.NoSuchProcess:
        raise process.failure() from None


def _timing(arrivals: Arrivals, before: list[float] | None, after: list[float] | None) -> Timing:
    first, wall = arrivals[0][0], arrivals[-1][0]
    if not (before and after):
        return Timing(first, wall)
    forward, other_threads = after[0] - before[0], after[1] - before[1]
    return Timing(first, wall, forward, wall - forward + other_threads)


def _send(process: Process, message: object) -> None:
    process.child.stdin.write(json.dumps(message).encode() + b"\n")
    process.child.stdin.flush()


def call(process: Process, message: object) -> Any:
    """Send a worker one message, and return its answer."""
    try:
        _send(process, message)
        return json.loads(process.child.stdout.readline())
    except (OSError, ValueError):
        raise process.failure() from None


def _over_http(client: Client, piece: str, fields: Callable[[Request], Json]) -> Runner:
    """Return a runner that streams /v1/completions. `piece` is the text of the token that every request draws."""

    def run(request: Request) -> Arrivals:
        body = {"prompt": request.prompt, "max_tokens": request.length, "logit_bias": {request.token: BIAS}}
        events = client.stream("/v1/completions", body | fields(request))
        texts = [
            (seconds, choice.get("text") or "") for seconds, event in events for choice in event.get("choices", ())
        ]
        return [(seconds, [request.token] * text.count(piece)) for seconds, text in texts if piece in text]

    return run


def _is_url(target: str) -> bool:
    return target.lower().startswith(("http://", "https://"))


def check_external_servers(targets: Sequence[str]) -> None:
    """Raise a `RequestError` unless each value of `against` is a URL or a program."""
    for target in targets:
        if not (_is_url(target) or shutil.which(target)):
            raise RequestError(
                f"{target} is neither a program nor a URL that starts with http:// or https://.", "against"
            )


class LayerSet(ExitStack):
    """All the layers, by name, and the settings that they share. Closing it ends their processes."""

    def __init__(self, model: Path, piece: str) -> None:
        super().__init__()
        self.layers: dict[str, Layer] = {}
        self.settings = LLMOptions()
        self.notes: list[str] = []
        """What the result should say about the layers."""
        self._model = model
        self._piece = piece

    def start(self, options: LLMOptions, loop: Path) -> None:
        """Start llamasrv's layers and the native ones. `loop` is the compiled reference loop.

        Only the `kernels` layer follows the option `own_kernels`. In the others, our kernels would hide overhead.
        """
        # They import at the same time but load in turn, since loading runs the model.
        command = [sys.executable, "-c", WORKER]
        workers = {name: self.enter_context(closing(Process(name, [*command, name], piped=True))) for name in WORKERS}
        resolved = call(workers["llm"], {"model": str(self._model), "options": {**options, "own_kernels": False}})
        self.settings = resolved["options"]
        setup = {"model": str(self._model), "options": model_options(self.settings), "loop": str(loop)}
        server, kernels, port = workers.pop("http"), workers.pop(KERNELS), free_port()
        for name, process in workers.items():
            if name != "llm":
                call(process, setup | {"context": resolved["context"]})
            self._add(name, partial(call, process), process, is_metered=True)
        _send(server, {**self.settings, "model": str(self._model), "port": port})
        client = Client(f"http://127.0.0.1:{port}")
        client.name = "http"
        server.wait_until(client.is_healthy)
        run = _over_http(client, self._piece, lambda request: {"cache_salt": request.salt})
        self._add("http", run, server, is_metered=True)
        if reason := _why_no_kernels(options, has_devices=resolved["has_devices"]):
            kernels.child.kill()
            self.notes.append(f"llamasrv's kernels are not measured: {reason}")
        else:
            self._add_kernels(kernels, options)

    def _add_kernels(self, process: Process, options: LLMOptions) -> None:
        """Add the default path as a layer, even if it falls back on llama.cpp's matmul: a baseline must catch that."""
        resolved = call(process, {"model": str(self._model), "options": options})
        self._add(KERNELS, partial(call, process), process, is_metered=True)
        if not resolved["has_own_matmul"]:
            self.notes.append(
                "In the kernels layer, llama.cpp multiplies most of the weights. `llamasrv doctor --model` says why."
            )

    def add_external_server(self, target: str, api_key: str | None) -> None:
        """Add a llama-server binary or a URL as a layer that is reported but not judged."""
        sampling: Mapping[str, Any] = checked(SamplingOptions, {})
        fields = {name: sampling[name] for name in ("temperature", "top_p")}
        if _is_url(target):
            process, client = None, Client(target, api_key)
            fields["model"] = _first_model(client)
        else:
            command = llama_server_command(target, self._model, self.settings)
            process, client = self.enter_context(serving(Path(target).name, command))
            fields["cache_prompt"] = False
        name = client.name if client.name not in self.layers else f"{client.name} ({len(self.layers)})"
        self._add(name, _over_http(client, self._piece, lambda _: fields), process)

    def _add(self, name: str, run: Runner, process: Process | None, *, is_metered: bool = False) -> None:
        self.layers[name] = Layer(name, run, process, is_metered)
        if process:
            process.child.suspend()


def _why_no_kernels(options: LLMOptions, *, has_devices: bool) -> str | None:
    """Return the reason if llamasrv's kernels cannot run, or None if they should."""
    if not options.get("own_kernels", True):
        return "own_kernels is off."
    if has_devices:
        return "the model is on a GPU."
    if not build.runnable_builds():
        return f"they do not run on this machine. {build.UNSUPPORTED}"
    return None


def _first_model(client: Client) -> str:
    try:
        return str(client.call("/v1/models")["data"][0]["id"])
    except (LookupError, TypeError):
        raise MeasurementError(f"{client.name} lists no model at /v1/models.") from None
