"""The generation that `trace` and `flame` watch. Run as a module, it is the process that py-spy starts."""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, with_config
from typing_extensions import TypedDict

from llamasrv import LLM, Result
from llamasrv.api.options import LLMOptions
from llamasrv.errors import LlamasrvError
from llamasrv.native._options import STRICT_KEYS, only
from llamasrv.profiling.options import refuse
from llamasrv.profiling.provenance import provenance


@with_config(STRICT_KEYS)
class Workload(TypedDict, total=False):
    prompt: Annotated[
        str, Field(default="The lighthouse keeper had one rule, and", min_length=1, description="Text to continue.")
    ]
    prompt_tokens: Annotated[
        int | None, Field(default=None, ge=1, le=2**24, description="Repeat or cut the prompt to this many tokens.")
    ]
    max_tokens: Annotated[int, Field(default=256, ge=1, le=2**16, description="Tokens to generate for each request.")]
    requests: Annotated[int, Field(default=1, ge=1, le=128, description="Replies to generate at once.")]
    temperature: Annotated[float | None, Field(default=None, ge=0, le=100, description="Default: the model's.")]


@with_config(STRICT_KEYS)
class WorkloadOptions(Workload, LLMOptions, total=False):
    pass


def refuse_unused(options: Any, instead: str) -> None:
    refuse(options, options, f"describes a workload to run, so it cannot go with {instead}")


def settle(llm: LLM) -> None:
    """Get what a new `LLM` does only once out of the way, or it would be charged to the first positions."""
    for thread in threading.enumerate():
        if thread.name == "llamasrv-warm-up":
            thread.join()
    llm.complete([0], max_tokens=1, cache_salt="settle")


def generate(llm: LLM, workload: Workload, done: Callable[[float], None]) -> tuple[dict[int, int], Result[Any]]:
    """Stream the replies to their full length. Returns each job's choice, and the result."""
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
    return {job.id: choice for choice, job in enumerate(stream._reading.ticket.jobs)}, stream.result


def _main(order: Path) -> None:
    """Does what the file says, and overwrites it with the provenance or the error."""
    model, options = json.loads(order.read_bytes())
    try:
        with LLM(model, **only(LLMOptions, options)) as llm:
            settle(llm)
            generate(llm, options, lambda _: None)
        outcome = {"provenance": provenance(llm.model.path, llm.options)}
    except LlamasrvError as error:
        outcome = {"error": {"kind": type(error).__name__, "message": str(error)}}
    order.write_text(json.dumps(outcome))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
