"""Starts the rungs, and has each carry out orders while all the others are suspended."""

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

from llamasrv.api.options import LLMOptions
from llamasrv.errors import RequestError
from llamasrv.native._options import checked, only
from llamasrv.native.model import ModelOptions
from llamasrv.native.sampling import SamplingOptions
from llamasrv.profiling.gate.worker import BIAS, Arrivals, Order, Runner
from llamasrv.profiling.options import flag_text
from llamasrv.profiling.servers import Client, Json, MeasurementError, Process, free_port, serving

WORKERS = ("native", "control", "low-level", "llm", "http")
WORKER = "import sys; from llamasrv.profiling.gate.worker import main; main(sys.argv[1])"
# A server that we did not start cannot be suspended, so its threads get this long to stop spinning.
SPIN_DOWN = 0.05


class Timing(NamedTuple):
    """Of one order, in seconds. A rung with no meter has only the first two."""

    first_token: float
    wall: float
    forward: float | None = None
    own: float | None = None
    """All that was not a forward pass, with the CPU time of threads that ran beside one."""


@dataclass
class Rung:
    name: str
    run: Runner
    process: Process | None
    is_metered: bool = False

    def block(self, orders: Sequence[Order]) -> list[Timing]:
        with self._awake():
            readings, replies = [self._reading()], []
            for order in orders:
                replies.append(self.run(order))
                readings.append(self._reading())
        for order, arrivals in zip(orders, replies, strict=True):
            if [token for _, tokens in arrivals for token in tokens] != [order.token] * order.length:
                raise MeasurementError(
                    f"{self.name} did not give the tokens that it was asked for, so its time says nothing. "
                    "It must run the same model, and honour logit_bias and max_tokens."
                )
        return [_timing(arrivals, *pair) for arrivals, pair in zip(replies, pairwise(readings), strict=True)]

    def _reading(self) -> list[float] | None:
        return _ask(self.process, None) if self.process and self.is_metered else None

    @contextmanager
    def _awake(self) -> Iterator[None]:
        """Compute threads spin on after their last graph, which would slow whichever rung comes next."""
        if self.process is None:
            yield
            time.sleep(SPIN_DOWN)
            return
        try:
            self.process.child.resume()
            yield
            self.process.child.suspend()
        except psutil.NoSuchProcess:
            raise self.process.failure() from None


def _timing(arrivals: Arrivals, before: list[float] | None, after: list[float] | None) -> Timing:
    first, wall = arrivals[0][0], arrivals[-1][0]
    if not (before and after):
        return Timing(first, wall)
    forward, beside = after[0] - before[0], after[1] - before[1]
    return Timing(first, wall, forward, wall - forward + beside)


def _tell(process: Process, message: object) -> None:
    process.child.stdin.write(json.dumps(message).encode() + b"\n")
    process.child.stdin.flush()


def _ask(process: Process, message: object) -> Any:
    try:
        _tell(process, message)
        return json.loads(process.child.stdout.readline())
    except (OSError, ValueError):
        raise process.failure() from None


def _over_http(client: Client, piece: str, fields: Callable[[Order], Json]) -> Runner:
    def run(order: Order) -> Arrivals:
        body = {"prompt": order.prompt, "max_tokens": order.length, "logit_bias": {order.token: BIAS}}
        events = client.stream("/v1/completions", body | fields(order))
        texts = [
            (seconds, choice.get("text") or "") for seconds, event in events for choice in event.get("choices", ())
        ]
        return [(seconds, [order.token] * text.count(piece)) for seconds, text in texts if piece in text]

    return run


def _llama_server(binary: str, model: Path, o: LLMOptions) -> list[str]:
    attention = {None: "auto", True: "on", False: "off"}[o["flash_attn"]]
    settings = {
        "--model": model,
        "--host": "127.0.0.1",
        "--port": "{port}",
        "--ctx-size": o["n_ctx"],
        "--threads": o["n_threads"],
        "--batch-size": o["n_batch"],
        "--ubatch-size": o["n_batch"],
        "--flash-attn": attention,
        "--cache-type-k": o["type_k"],
        "--cache-type-v": o["type_v"],
        "--cache-ram": o["cache_ram"],
        "--n-gpu-layers": o["n_gpu_layers"],
        "--rope-freq-base": o["rope_freq_base"],
        "--rope-freq-scale": o["rope_freq_scale"],
        "--device": o["device"] or None,
        "--tensor-split": o["tensor_split"] or None,
        "--split-mode": o["split_mode"],
        "--main-gpu": o["main_gpu"],
        "--override-tensor": o["override_tensor"] or None,
        "--n-cpu-moe": max(0, o["n_cpu_moe"]) or None,
    }
    words = [flag_text(word) for pair in settings.items() if pair[1] is not None for word in pair]
    return [binary, *words, *["--cpu-moe"] * (o["n_cpu_moe"] < 0)]


def _is_url(rival: str) -> bool:
    return rival.lower().startswith(("http://", "https://"))


def check_rivals(rivals: Sequence[str]) -> None:
    for rival in rivals:
        if not (_is_url(rival) or shutil.which(rival)):
            raise RequestError(
                f"{rival} is neither a program nor a URL that starts with http:// or https://.", "against"
            )


class Ladder(ExitStack):
    """All the rungs, by name, and the settings that they share."""

    def __init__(self, model: Path, piece: str) -> None:
        super().__init__()
        self.rungs: dict[str, Rung] = {}
        self.settings = LLMOptions()
        self._model = model
        self._piece = piece

    def start(self, options: LLMOptions, loop: Path) -> None:
        # They import at the same time but load in turn, since loading runs the model.
        command = [sys.executable, "-c", WORKER]
        workers = {name: self.enter_context(closing(Process(name, [*command, name], piped=True))) for name in WORKERS}
        facts = _ask(workers["llm"], {"model": str(self._model), "options": options})
        self.settings = facts["options"]
        setup = {"model": str(self._model), "options": only(ModelOptions, self.settings), "loop": str(loop)}
        server, port = workers.pop("http"), free_port()
        for name, process in workers.items():
            if name != "llm":
                _ask(process, setup | {"context": facts["context"]})
            self._add(name, partial(_ask, process), process, is_metered=True)
        _tell(server, {**self.settings, "model": str(self._model), "port": port})
        client = Client(f"http://127.0.0.1:{port}")
        client.name = "http"
        server.wait_until(client.is_healthy)
        run = _over_http(client, self._piece, lambda order: {"cache_salt": order.salt})
        self._add("http", run, server, is_metered=True)

    def add_rival(self, rival: str, api_key: str | None) -> None:
        sampling: Mapping[str, Any] = checked(SamplingOptions, {})
        fields = {name: sampling[name] for name in ("temperature", "top_p")}
        if _is_url(rival):
            process, client = None, Client(rival, api_key)
            fields["model"] = _first_model(client)
        else:
            command = _llama_server(rival, self._model, self.settings)
            process, client = self.enter_context(serving(Path(rival).name, command))
            fields["cache_prompt"] = False
        name = client.name if client.name not in self.rungs else f"{client.name} ({len(self.rungs)})"
        self._add(name, _over_http(client, self._piece, lambda _: fields), process)

    def _add(self, name: str, run: Runner, process: Process | None, *, is_metered: bool = False) -> None:
        self.rungs[name] = Rung(name, run, process, is_metered)
        if process:
            process.child.suspend()


def _first_model(client: Client) -> str:
    try:
        return str(client.call("/v1/models")["data"][0]["id"])
    except (LookupError, TypeError):
        raise MeasurementError(f"{client.name} lists no model at /v1/models.") from None
