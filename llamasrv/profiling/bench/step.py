"""`step`: times one decode step at fixed KV depths and batch sizes."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any, cast

import numpy as np
from pydantic import Field

from llamasrv import native
from llamasrv._options import StrictDict, checked, only
from llamasrv._progress import progress
from llamasrv.api.options import LLMOptions
from llamasrv.errors import DecodeError, RequestError
from llamasrv.loading import build
from llamasrv.loading.options import LoadOptions
from llamasrv.models import DEFAULT_MODEL
from llamasrv.native.context import DEFAULT_BATCH, ComputeOptions
from llamasrv.native.devices import machine
from llamasrv.native.memory import SequenceMemory
from llamasrv.native.weights import ModelOptions
from llamasrv.profiling import documents
from llamasrv.profiling.documents import Document
from llamasrv.profiling.options import COMMAS, refuse, split
from llamasrv.profiling.report import save
from llamasrv.profiling.sections import Bar, Section
from llamasrv.recording.provenance import describe, provenance

# These belong to the engine, which takes no part, or follow from the depths and batch sizes.
UNUSED = (
    "n_ctx",
    "max_model_len",
    "n_parallel",
    "draft",
    "cache_ram",
    "stream_interval",
    "chat_template",
    "tool_format",
)
WARM_UP_STEPS = 2
# Larger than any CPU's cache.
BANDWIDTH_BYTES = 2**30
COLUMNS = {
    "depth": "depth",
    "batch": "batch",
    "tokens": "tokens each",
    "median_ms": "median ms",
    "mean_ms": "mean",
    "min_ms": "min",
    "max_ms": "max",
    "p99_ms": "p99",
    "tokens_per_second": "tokens/s",
    "gb_per_second": "GB/s",
    "bandwidth_percent": "% of bandwidth",
}

Size = Annotated[int, Field(ge=1, le=256)]


class StepOptions(StrictDict, total=False):
    """The grid of depths, batch sizes and tokens per sequence."""

    depth: Annotated[
        list[Annotated[int, Field(ge=0, le=2**22)]],
        COMMAS,
        Field(default=[33], min_length=1, description="Tokens already in each sequence, joined by commas."),
    ]
    batch: Annotated[list[Size], COMMAS, Field(default=[1], min_length=1, description="Sequences in the step.")]
    tokens: Annotated[
        list[Size], COMMAS, Field(default=[1], min_length=1, description="Tokens of each sequence, as with a draft.")
    ]
    repeat: Annotated[int, Field(default=100, ge=1, le=10**6, description="Timed steps at each point.")]


def step(
    model: str | os.PathLike[str] = DEFAULT_MODEL, *, out: str | os.PathLike[str] | None = None, **options: Any
) -> Document:
    """Time a decode step at each point of a grid. Writes step.json and step.csv under `out`.

    `options` are those of `StepOptions`, and those of `LLM` that concern the model or a forward pass.
    """
    grid, given = split(StepOptions, options)
    refuse(given, UNUSED, "has no bearing on a single step. Leave it out")
    n_batch = checked(LLMOptions, given)["n_batch"] or DEFAULT_BATCH
    if max(grid["batch"]) * max(grid["tokens"]) > n_batch:
        raise RequestError(f"batch times tokens must not exceed n_batch, which is {n_batch}.", "batch")
    points, rows = list(product(grid["depth"], grid["batch"], grid["tokens"])), []
    n_seq = max(grid["batch"])
    sizes = {
        "n_ctx": max(2, n_seq * (max(grid["depth"]) + max(grid["tokens"]))),
        "n_batch": n_batch,
        "n_parallel": n_seq,
    }
    plan = build.plan_alone(model, checked(LLMOptions, {**given, **sizes}))
    settings = plan.options
    with build.load_model(plan) as loaded, progress("Timing steps", len(points)) as report:
        origin = provenance(loaded.path, {**only(ModelOptions, settings), **only(ComputeOptions, settings)})
        bandwidth = memory_bandwidth(cast(int, settings["n_threads"])) if origin["backend"] == "CPU" else None
        for done, point in enumerate(points, 1):
            rows.append(_measure(loaded, settings, *point, grid["repeat"], bandwidth))
            report(done)
    document = documents.new(
        "step", rows=rows, repeat=grid["repeat"], bandwidth_gb_per_second=bandwidth, provenance=origin
    )
    if out is not None:
        documents.write_csv(Path(out) / "step.csv", list(COLUMNS), _table(document))
    return save(document, out)


def memory_bandwidth(n_threads: int) -> float:
    """Measure the most GB/s that this many threads read from RAM. NumPy's `max` is vectorized and frees the GIL."""
    parts = np.array_split(np.ones(min(BANDWIDTH_BYTES, machine.available_memory() // 4) // 4, np.int32), n_threads)
    seconds = []
    with ThreadPoolExecutor(n_threads) as pool:
        for _ in range(7):
            start = perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(perf_counter() - start)
    return sum(part.nbytes for part in parts) / min(seconds) / 1e9


def _measure(
    model: native.Model,
    settings: LoadOptions,
    depth: int,
    batch: int,
    tokens: int,
    repeat: int,
    bandwidth: float | None,
) -> dict[str, Any]:
    compute = only(ComputeOptions, {**settings, "n_ctx": max(2, batch * (depth + tokens))})
    with model.context(**compute, n_seq=batch, n_outputs=batch * tokens) as context:
        seconds = np.array(list(islice(step_times(context, depth, tokens), WARM_UP_STEPS, WARM_UP_STEPS + repeat)))
        bytes_read = model.n_bytes + batch * SequenceMemory(context).state_size(0)
    median = float(np.median(seconds))
    spread = {"mean": seconds.mean(), "min": seconds.min(), "max": seconds.max(), "p99": np.percentile(seconds, 99)}
    return {
        "depth": depth,
        "batch": batch,
        "tokens": tokens,
        "median_ms": median * 1000,
        **{f"{name}_ms": float(value) * 1000 for name, value in spread.items()},
        "tokens_per_second": batch * tokens / median,
        "gb_per_second": bytes_read / median / 1e9,
        "bandwidth_percent": bandwidth and 100 * bytes_read / median / 1e9 / bandwidth,
    }


def step_times(context: native.Context, depth: int, tokens: int, outputs: int | None = None) -> Iterator[float]:
    """Yield the seconds of one step after another. Each adds `tokens` to every sequence at the same `depth`.

    The last `outputs` of them get logits; by default all do.
    """
    token_ids = random.Random(0).choices(range(context.model.vocab.size), k=depth + tokens)
    sequences = SequenceMemory(context)
    with context.slot() as slot:
        if depth:
            slot.eval(token_ids[:depth], copy=False)
        prefix = sequences.read_state(slot.seq)
    batch = native.Batch(context)
    for seq in range(context.n_seq):
        batch.add(token_ids[depth:], seq=seq, position=depth, outputs=outputs or tokens)
    while True:
        for seq in range(context.n_seq):
            # Restoring gives each sequence cells of its own, and also serves memory that cannot be rewound.
            if context.truncate(seq, depth) < depth and not sequences.write_state(seq, prefix):
                raise DecodeError(f"The KV cache has no room for {context.n_seq} sequences of {depth} tokens.")
        start = perf_counter()
        context.decode(batch)
        yield perf_counter() - start


def _table(document: Document) -> list[list[Any]]:
    return [[row[name] for name in COLUMNS] for row in document["rows"]]


def section(document: Document) -> Section:
    rows = {f"{row['batch']} x {row['tokens']} tokens at depth {row['depth']}": row for row in document["rows"]}
    bars = [Bar(name, row["median_ms"], f"{row['tokens_per_second']:,.0f} tokens/s") for name, row in rows.items()]
    first, fastest = document["rows"][0], max(rows, key=lambda name: rows[name]["tokens_per_second"])
    conclusion = f"A pass of {bars[0].label} takes {first['median_ms']:.2f} ms"
    notes = [f"{document['repeat']} steps a row. {describe(document['provenance'])}."]
    if bandwidth := document["bandwidth_gb_per_second"]:
        conclusion += f", and reads at {first['bandwidth_percent']:.0f}% of the memory's bandwidth"
        notes.append(f"These threads read RAM at {bandwidth:.1f} GB/s. Weights in the CPU's cache can beat that.")
    if (gain := rows[fastest]["tokens_per_second"] / first["tokens_per_second"]) > 1:
        conclusion += f". One of {fastest} gives {gain:.1f} times its throughput"
    tables = [(list(COLUMNS.values()), _table(document))]
    return Section("One forward pass", f"{conclusion}.", tables, notes, bars, "milliseconds a pass")
