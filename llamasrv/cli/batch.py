"""`llamasrv batch`: answers a file of requests in OpenAI's batch format."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Annotated

from pydantic import Field

from llamasrv.api.input.defaults import RequestDefaults
from llamasrv.api.options import gather_defaults
from llamasrv.cli.flags import add_flags, add_words, given_options, take_model
from llamasrv.errors import RequestError
from llamasrv.server.batch.runner import run_batch
from llamasrv.server.settings import ModelSettings


class _Options(ModelSettings, total=False):
    model: Annotated[str | None, Field(default=None, description="Default: the one that each request names.")]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Answers are appended as they end. Run it again after a stop, and it does only what is missing. "
        "It exits with 1 if any request got an error."
    )
    add_words(parser, "[MODEL] IN.jsonl OUT.jsonl", 'A line is {"custom_id": ..., "url": ..., "body": {...}}.')
    add_flags(parser.add_argument_group("model"), _Options)
    add_flags(parser.add_argument_group("request defaults"), RequestDefaults)


def run(arguments: argparse.Namespace) -> int:
    if len(arguments.words) < 2:
        raise RequestError("Give the input file and the output file: llamasrv batch [MODEL] IN.jsonl OUT.jsonl")
    *arguments.words, source, target = arguments.words
    take_model(arguments)
    options = gather_defaults({**given_options(arguments, _Options), **given_options(arguments, RequestDefaults)})
    counts = run_batch(Path(source), Path(target), options)
    earlier = f", {counts.earlier} of them from an earlier run" if counts.earlier else ""
    print(f"{target} has {counts.total} results{earlier}. {counts.failed} hold an error.", file=sys.stderr)
    return int(counts.failed > 0)
