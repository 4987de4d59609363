"""A rung in a process of its own. It reads an order from each line of stdin, and answers on stdout.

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
from llamasrv.errors import LlamasrvError
from llamasrv.native._loop import Loop
from llamasrv.native._options import checked
from llamasrv.profiling.gate.meter import Meter

# Every rung samples as usual, but with this added to one logit, so that they all draw the same tokens.
BIAS = 100.0

Arrivals = list[tuple[float, list[int]]]
"""The seconds from the call until its caller had some more of the reply, and those tokens."""


class Order(NamedTuple):
    prompt: list[int]
    length: int
    token: int
    salt: str


Runner = Callable[[Order], Arrivals]


def native_rung(context: native.Context, loop: Loop, meter: Meter) -> Runner:
    sampler = native.Sampler(context.model.vocab)

    def run(order: Order) -> Arrivals:
        tokens, seconds = loop.generate(order.prompt, order.length, sampler, order.token, BIAS)
        meter.forward = loop.forward.value
        return [(moment, [token]) for moment, token in zip(seconds, tokens, strict=True)]

    return run


def low_level_rung(context: native.Context) -> Runner:
    vocab = context.model.vocab

    def run(order: Order) -> Arrivals:
        start, pending, arrivals = perf_counter(), order.prompt, []
        with context.slot() as slot, native.Sampler(vocab, logit_bias={order.token: BIAS}) as sampler:
            for _ in range(order.length):
                pending = [sampler.sample(slot.eval(pending, copy=False))]
                vocab.piece(pending[0])
                arrivals.append((perf_counter() - start, pending))
        return arrivals

    return run


def llm_rung(llm: LLM) -> Runner:
    def run(order: Order) -> Arrivals:
        start = perf_counter()
        stream = llm.stream_complete(
            order.prompt, max_tokens=order.length, logit_bias={order.token: BIAS}, cache_salt=order.salt
        )
        return [(perf_counter() - start, event.tokens) for event in stream.events() if event.tokens]

    return run


def load(rung: str, setup: dict[str, Any]) -> tuple[Runner, Meter, dict[str, Any]]:
    """The `LLM` comes first, and says which settings it chose, so that the other rungs can take the same."""
    if rung == "llm":
        llm = LLM(setup["model"], **setup["options"])
        return llm_rung(llm), Meter(), {"options": llm.options, "context": llm._engine.stepper._context.options}
    context = native.Model(setup["model"], **setup["options"]).context(**setup["context"])
    if rung == "low-level":
        return low_level_rung(context), Meter(), {}
    loop = Loop(Path(setup["loop"]), context)  # Before the meter, so that it gets the C function itself.
    return native_rung(context, loop, meter := Meter()), meter, {}


def serve(options: dict[str, Any]) -> None:
    """The server as users run it, with a thread beside it that only reads the meter."""
    from llamasrv.server import run, settings

    meter = Meter()

    def answer() -> None:
        for _ in sys.stdin:
            print(json.dumps(meter.read(without=threading.current_thread())), flush=True)

    threading.Thread(target=answer, daemon=True).start()
    run.serve(checked(settings.ServerOptions, options))


def main(rung: str) -> None:
    try:
        if rung == "http":
            return serve(json.loads(input()))
        run, meter, facts = load(rung, json.loads(input()))
        print(json.dumps(facts), flush=True)
        for order in map(json.loads, sys.stdin):
            print(json.dumps(run(Order(*order)) if order else meter.read()), flush=True)
    except LlamasrvError as error:
        sys.exit(str(error))
