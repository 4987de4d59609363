"""What `trace` and `flame` run: a workload or a user's program. As a script, it is the process that py-spy starts."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from llamasrv import LLM, Result
from llamasrv._options import StrictDict, only
from llamasrv.api.options import LLMOptions
from llamasrv.errors import LlamasrvError, RequestError
from llamasrv.profiling.options import refuse
from llamasrv.recording.provenance import provenance

_STANDARD_ERROR = 2


class Workload(StrictDict, total=False):
    """What to generate."""

    prompt: Annotated[
        str, Field(default="The lighthouse keeper had one rule, and", min_length=1, description="Text to continue.")
    ]
    prompt_tokens: Annotated[
        int | None, Field(default=None, ge=1, le=2**24, description="Repeat or cut the prompt to this many tokens.")
    ]
    max_tokens: Annotated[int, Field(default=256, ge=1, le=2**16, description="Tokens to generate for each request.")]
    requests: Annotated[int, Field(default=1, ge=1, le=128, description="Requests to run at once.")]
    temperature: Annotated[float | None, Field(default=None, ge=0, le=100, description="Default: the model's.")]


class WorkloadOptions(Workload, LLMOptions, total=False):
    """A workload, and the options of the `LLM` that runs it."""


def refuse_unused(options: Any, instead: str) -> None:
    """Raise a `RequestError` if any workload option is set, because `instead` replaces the workload."""
    refuse(options, options, f"describes a workload to run, so it cannot go with {instead}")


def warm_up(llm: LLM) -> None:
    """Finish the one-time work of a new `LLM`, which would otherwise be charged to the first positions."""
    for thread in threading.enumerate():
        if thread.name == "llamasrv-warm-up":
            thread.join()
    llm.complete([0], max_tokens=1, cache_salt="warm-up")


def generate(llm: LLM, workload: Workload, done: Callable[[float], None]) -> tuple[dict[int, int], Result[Any]]:
    """Stream the outputs to their full length. Return the choice index of each sequence id, and the result."""
    prompt: Any = workload["prompt"]
    if length := workload["prompt_tokens"]:
        prompt = list(islice(cycle(llm.model.vocab.encode(prompt)), length))
    options: Any = {"max_tokens": workload["max_tokens"], "temperature": workload["temperature"]}
    count = shown = 0
    with llm.stream_complete(prompt, n=workload["requests"], ignore_eos=True, **options) as stream:
        for event in stream.events():
            count += len(event.tokens)
            # Drawing the bar holds the GIL, which the engine would be seen to wait for.
            if (share := count / (workload["max_tokens"] * workload["requests"])) >= (shown + 1) / 10:
                shown += 1
                done(share)
    return {sequence_id: choice for choice, sequence_id in enumerate(stream.processor.handle.ids)}, stream.result


def run_program(command: Sequence[str], variables: Mapping[str, str] = {}) -> int:
    """Run `command` to its end, and return its exit status. Ctrl-C ends the program, and not the profiler.

    Its output goes to standard error, as the profiler's result has standard output.
    """
    if isinstance(command, str) or not command:
        raise RequestError('command is a list of words, such as ["python", "app.py"].', "command")
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # The handler does nothing. With SIG_IGN, the child would ignore Ctrl-C too.
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: None))
        try:
            return subprocess.call(command, env={**os.environ, **variables}, stdout=_STANDARD_ERROR)
        except OSError as error:
            raise RequestError(f"Cannot run {command[0]}: {error.strerror}.", "command") from None


def _main(task_file: Path) -> None:
    """Run the workload that the file describes, and overwrite the file with the provenance or the error."""
    model, options = json.loads(task_file.read_bytes())
    try:
        with LLM(model, **only(LLMOptions, options)) as llm:
            warm_up(llm)
            generate(llm, options, lambda _: None)
        outcome = {"provenance": provenance(llm.model.path, llm.options)}
    except LlamasrvError as error:
        outcome = {"error": {"kind": type(error).__name__, "message": str(error)}}
    task_file.write_text(json.dumps(outcome))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
