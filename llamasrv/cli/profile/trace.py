"""`llamasrv profile trace`: shows where each token's time goes."""

from __future__ import annotations

import argparse
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from llamasrv._cache import announce
from llamasrv._options import only
from llamasrv.api.tracing import subfolder_name
from llamasrv.cli.client import ServerAddress, send
from llamasrv.cli.flags import add_flags, given_options
from llamasrv.cli.profile import add_program, model_and_options, present
from llamasrv.errors import RequestError
from llamasrv.profiling.documents import Document, cell_text, print_table, write_text
from llamasrv.profiling.tracing.trace import recordings_folder, trace
from llamasrv.profiling.workload import Workload, WorkloadOptions, refuse_unused
from llamasrv.recording.provenance import describe
from llamasrv.recording.recorder import FILE, OLDER_FILE

DEFAULT_SECONDS, MAX_SECONDS = 60, 86400
MAX_SLOWEST_SHOWN = 5


def configure(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    about = "Report on what LLAMASRV_TRACE=DIR or `llamasrv serve --trace DIR` recorded."
    parser.add_argument("--recording", type=Path, metavar="DIR", help=about)
    server = parser.add_argument_group("a running server")
    add_flags(server, ServerAddress)
    about = f"How long to record it. Ctrl-C stops sooner. Default: {DEFAULT_SECONDS}."
    server.add_argument("--seconds", type=float, help=about)
    add_flags(parser.add_argument_group("workload"), Workload)


def workload(arguments: argparse.Namespace, *, is_run: bool) -> dict[str, Any]:
    """Return the model and the options.

    Without `is_run`, environment variables are ignored, and flags are passed on so that the tool refuses them.
    """
    flags: Any = only(WorkloadOptions, vars(arguments))
    if not is_run:
        return {"model": getattr(arguments, "model", None), **flags}
    model, options = model_and_options(arguments)
    return {"model": model, **flags, **options}


def run(arguments: argparse.Namespace) -> None:
    options = workload(arguments, is_run=not (arguments.recording or arguments.program or "url" in arguments))
    sources = {"recording": arguments.recording, "command": arguments.program or None}
    if "url" not in arguments:
        if arguments.seconds is not None or "api_key" in arguments:
            raise RequestError("--seconds and --api-key go with --url.")
        present(arguments, trace(**sources, out=arguments.out, **options), show)
        return
    refuse_unused(options | sources, "--url")
    with recordings_folder(arguments.out) as folder:
        _record_server(given_options(arguments, ServerAddress), arguments.seconds or DEFAULT_SECONDS, folder)
        present(arguments, trace(recording=folder, out=arguments.out), show)


def _record_server(server: ServerAddress, seconds: float, folder: Path) -> None:
    """Have a running server record for a while, and save what it recorded in `folder`."""
    if not 0 < seconds <= MAX_SECONDS:
        raise RequestError(f"--seconds must be above 0 and at most {MAX_SECONDS}.")
    send(server, "/extras/trace/start", {})
    announce(f"Recording for {seconds:g} s. Send the server its usual requests. Ctrl-C stops sooner.")
    with suppress(KeyboardInterrupt):
        time.sleep(seconds)
    recordings = send(server, "/extras/trace/stop", {})["recordings"]
    if not recordings:
        raise RequestError("The server had no generating model loaded meanwhile.")
    for model, texts in recordings.items():
        for name in texts.keys() & {FILE, OLDER_FILE}:
            write_text(folder / subfolder_name(unquote(model)) / name, texts[name])


def show(document: Document) -> None:
    print(cell_text(describe(document["provenance"])))
    print(f"{document['tokens']} tokens from {document['passes']} passes, for {document['requests']} request(s)\n")
    for number, finding in enumerate(document["findings"], 1):
        print(f"{number}. {finding['text']}\n   {finding['advice']}")
    print()
    phases = [(row["phase"], row["ms"], f"{row['share']:.2%}") for row in document["phases"] if row["ms"]]
    print_table(("phase", "ms", "share"), [*phases, ("in all", document["total_ms"], "100%")])
    print()
    spreads = [(name, *spread.values()) for name, spread in document["latency_ms"].items() if spread]
    print_table(("latency, ms", "median", "p99", "max"), spreads)
    if len(slowest := document["slowest"][:MAX_SLOWEST_SHOWN]) > 1:
        print()
        names = "slowest requests", "prompt", "cached", "output", "queue ms", "first token ms", "total ms"
        print_table(names, [tuple(row.values()) for row in slowest])
    if ranges := document["by_position"]:
        print()
        columns = "position", "tokens", "per pass", "llama.cpp ms/token", "Python ms/token", "Python median"
        print_table(columns, map(_range, ranges))
    print(f"\n{document['growth']['summary']}")
    if device := document["device"]:
        print(cell_text(device["summary"]))
    if document["lost_steps"]:
        print(f"{document['lost_steps']} steps were lost to a slow disk. Their time is in the remainder or idle.")
    for note in document["notes"]:
        print(cell_text(note))


def _range(row: Document) -> tuple[object, ...]:
    python = f"{row['python_ms']:.3f}", f"{row['python_median_ms']:.3f}"
    return f"{row['first']}-{row['last']}", row["tokens"], row["tokens_per_pass"], row["native_ms"], *python
