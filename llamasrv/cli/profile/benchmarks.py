"""The tools of `llamasrv profile` that only pass their flags to a function, and print its document."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from llamasrv.cli.flags import add_flags, given_options
from llamasrv.cli.profile import model_and_options, present
from llamasrv.models import DEFAULT_MODEL
from llamasrv.profiling import gate
from llamasrv.profiling.accuracy import quality
from llamasrv.profiling.accuracy import summary as scores
from llamasrv.profiling.bench import speculative, step, sweep
from llamasrv.profiling.documents import Document
from llamasrv.profiling.gate import summary


class Benchmark(NamedTuple):
    """A tool's function and its own options."""

    measure: Callable[..., Document]
    options: type[Any]
    without: Collection[str] = ()
    model: str = DEFAULT_MODEL
    exit_codes: Mapping[str, int] | None = None
    """The exit status for each verdict, if the document has one."""
    epilog: str | None = None


BENCHMARKS = {
    "compare": Benchmark(
        gate.compare,
        gate.GateOptions,
        without=("draft", "rpc"),
        model=gate.GATE_MODEL,
        exit_codes=summary.EXIT_CODES,
        epilog="Exits with 0 within the budget, 1 for a regression, 2 for misuse, 3 if noise leaves it open. "
        f"The default model here is {gate.GATE_MODEL}.",
    ),
    "quality": Benchmark(
        quality.quality,
        quality.QualityOptions,
        without=("rpc",),
        exit_codes=scores.EXIT_CODES,
        epilog="Exits with 1 if any kind of task is worse than on the reference beyond noise, and 2 for misuse.",
    ),
    "speculative": Benchmark(speculative.speculative, speculative.SpeculativeOptions),
    "step": Benchmark(step.step, step.StepOptions, without=step.UNUSED),
    "sweep": Benchmark(sweep.sweep, sweep.SweepOptions),
}


def configure(parser: argparse.ArgumentParser) -> None:
    benchmark = BENCHMARKS[parser.get_default("tool")]
    parser.epilog = benchmark.epilog
    parser.set_defaults(without=benchmark.without)
    add_flags(parser, benchmark.options)


def run(arguments: argparse.Namespace) -> int:
    benchmark = BENCHMARKS[arguments.tool]
    model, options = model_and_options(arguments, benchmark.model)
    document = benchmark.measure(model, out=arguments.out, **options, **given_options(arguments, benchmark.options))
    present(arguments, document)
    return benchmark.exit_codes[document["verdict"]] if benchmark.exit_codes else 0
