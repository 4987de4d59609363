"""Runs one layer in its own process. It reads a request from each line of stdin, and answers on stdout.

A line of `null` asks for the meter's reading instead.

Sharing a process would change what is measured: OpenMP keeps a team for each calling thread, and stops spinning
once the teams together outnumber the cores.
"""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from llamasrv import LLM, native
from llamasrv._options import checked
from llamasrv.errors import LlamasrvError
from llamasrv.native.bench.reference_loop import Loop
from llamasrv.profiling.gate.meter import Meter
from llamasrv.profiling.gate.verdicts import KERNELS

# Every layer samples as usual, but with this added to one logit, so that they all draw the same tokens.
BIAS = 100.0

Arrivals = list[tuple[float, list[int]]]
"""For each piece of the output, the seconds from the call until the caller had it, and its tokens."""


class Request(NamedTuple):
    """A prompt to continue with `length` copies of `token`. `salt` keeps it out of the prefix cache."""

    prompt: list[int]
    length: int
    token: int
    salt: str


Runner = Callable[[Request], Arrivals]


def native_runner(context: native.Context, loop: Loop, meter: Meter) -> Runner:
    """Return a runner for the C loop, which times its own forward passes."""
    sampler = native.Sampler(context.model.vocab)

    def run(request: Request) -> Arrivals:
        tokens, seconds = loop.generate(request.prompt, request.length, sampler, request.token, BIAS)
        meter.forward = loop.forward.value
        return [(moment, [token]) for moment, token in zip(seconds, tokens, strict=True)]

    return run


def low_level_runner(context: native.Context) -> Runner:
    """Return a runner that loops in Python over the low-level API."""
    vocab = context.model.vocab

    def run(request: Request) -> Arrivals:
        start, pending, arrivals = perf_counter(), request.prompt, []
        with context.slot() as slot, native.Sampler(vocab, logit_bias={request.token: BIAS}) as sampler:
            for _ in range(request.length):
                pending = [sampler.sample(slot.eval(pending, copy=False))]
                vocab.piece(pending[0])
                arrivals.append((perf_counter() - start, pending))
        return arrivals

    return run


def llm_runner(llm: LLM) -> Runner:
    """Return a runner that streams from an `LLM`."""

    def run(request: Request) -> Arrivals:
        start = perf_counter()
        stream = llm.stream_complete(
            request.prompt, max_tokens=request.length, logit_bias={request.token: BIAS}, cache_salt=request.salt
        )
        return [(perf_counter() - start, event.tokens) for event in stream.events() if event.tokens]

    return run


def load(layer: str, setup: dict[str, Any]) -> tuple[Runner, Meter, dict[str, Any]]:
    """Load a layer, and return its runner, its meter and the settings that it resolved.

    The `llm` layer is loaded first, so that the other layers can take the settings that it chose.
    """
    if layer in ("llm", KERNELS):
        llm = LLM(setup["model"], **setup["options"])
        engine = llm.runtime.engine
        resolved = {
            "options": llm.options,
            "context": engine.context_options,
            "has_devices": bool(llm.model.placement.devices),
            "has_own_matmul": engine.has_own_matmul,
        }
        return llm_runner(llm), Meter(), resolved
    context = native.Model(setup["model"], **setup["options"]).context(**setup["context"])
    if layer == "low-level":
        return low_level_runner(context), Meter(), {}
    loop = Loop(Path(setup["loop"]), context)  # A loop made after the meter would get its wrapper, not C's function.
    return native_runner(context, loop, meter := Meter()), meter, {}


def serve(options: dict[str, Any]) -> None:
    """Run the server as users do, with one more thread that only answers requests for the meter's reading."""
    from llamasrv.server import run, settings

    meter = Meter()

    def answer() -> None:
        for _ in sys.stdin:
            print(json.dumps(meter.read(without=threading.current_thread())), flush=True)

    threading.Thread(target=answer, daemon=True).start()
    run.serve(checked(settings.ServerOptions, options))


def main(layer: str) -> None:
    """Load `layer` as the first line of stdin says, and answer the lines that follow."""
    try:
        if layer == "http":
            return serve(json.loads(input()))
        run, meter, resolved = load(layer, json.loads(input()))
        print(json.dumps(resolved), flush=True)
        for request in map(json.loads, sys.stdin):
            print(json.dumps(run(Request(*request)) if request else meter.read()), flush=True)
    except LlamasrvError as error:
        sys.exit(str(error))
