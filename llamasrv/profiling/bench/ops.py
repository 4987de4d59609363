"""`ops`: the time of each ggml operation in a prefill pass and in a decode pass."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Unpack

import numpy as np
from pydantic import Field

from llamasrv import native
from llamasrv._options import StrictDict, checked, only
from llamasrv._progress import progress
from llamasrv.errors import DecodeError, RequestError
from llamasrv.loading import build
from llamasrv.loading.options import LoadOptions
from llamasrv.models import DEFAULT_MODEL
from llamasrv.native.bench.op_timer import Node, ObservedContext
from llamasrv.native.context import DEFAULT_BATCH, ComputeOptions
from llamasrv.native.weights import ModelOptions
from llamasrv.profiling import documents
from llamasrv.profiling.bench.step import step_times
from llamasrv.profiling.documents import Document
from llamasrv.profiling.report import save
from llamasrv.profiling.sections import Bar, Section
from llamasrv.recording.provenance import describe, provenance

COLUMNS = (
    *("framework", "version", "device", "op_name", "kernel_source", "m", "n", "k", "quant_type", "latency_ms"),
    *("phase", "tensor", "operand"),
)
# The parts of a model, each with what llama.cpp has in the names of its operations and tensors. The first match counts.
PARTS = {
    "norms": r"^\w*norm|^mul \w*norm",
    "output head": r"result_output|mul_mat.* (output|token_embd)\.weight",
    "experts": "moe|exps|shexp",
    "feed-forward": "ffn",
    "attention": "attn_ext|kq|soft_max",
    "attention's projections": "attn|[qkv]cur|rope|cache_[kv]",
    "recurrent layers": "ssm|conv|delta|wkv",
    "the rest": "",
}


class PassOptions(StrictDict, total=False):
    """The sizes of the two forward passes, and how often to time them."""

    prompt_tokens: Annotated[int, Field(default=32, ge=1, le=2**17, description="Tokens in the prefill pass.")]
    depth: Annotated[int, Field(default=32, ge=0, le=2**24, description="Tokens in the cache before the decode pass.")]
    repeat: Annotated[int, Field(default=10, ge=1, le=10_000, description="Passes to take each median over.")]


class OpsOptions(PassOptions, ModelOptions, ComputeOptions, total=False):
    """All the options of `ops`."""


def ops(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    out: str | os.PathLike[str] | None = None,
    **options: Unpack[OpsOptions],
) -> Document:
    """Time every node of the graph, and the same passes unobserved. `out` gets ops.json and ops.csv."""
    options = checked(OpsOptions, options)
    n_batch = options["n_batch"] or DEFAULT_BATCH
    if options["prompt_tokens"] > n_batch:
        raise RequestError(f"One pass holds at most n_batch={n_batch} prompt_tokens.", "prompt_tokens")
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
    n_ctx = options["n_ctx"] or max(options["prompt_tokens"], options["depth"]) + 1
    sizes = {"n_ctx": n_ctx, "n_batch": n_batch, "n_parallel": 1}
    plan = build.plan_alone(model, checked(LoadOptions, {**only(LoadOptions, options), **sizes}))
    compute: Any = only(ComputeOptions, plan.options)
    shapes = {"prefill": (0, options["prompt_tokens"]), "decode": (options["depth"], 1)}
    with build.load_model(plan) as loaded, progress("Timing operations", 2) as done:
        plain, observed = loaded.context(**compute, n_seq=1), ObservedContext(loaded, **compute, n_seq=1)
        origin = provenance(loaded.path, {**options, **only(OpsOptions, plan.options)})
        rows, costs = [], []
        for number, (phase, shape) in enumerate(shapes.items()):
            timed, cost = _measure(plain, observed, *shape, options["repeat"], lambda part, n=number: done(n + part))
            rows += [_row(node, ms, phase, origin) for node, ms in timed]
            costs.append({"phase": phase, **cost})
    document = documents.new("ops", provenance=origin, observing=costs, summary=_summary(rows), operations=rows)
    if out is not None:
        documents.write_csv(Path(out, "ops.csv"), COLUMNS, ([row[name] for name in COLUMNS] for row in rows))
    return save(document, out)


def _measure(
    plain: native.Context, observed: ObservedContext, depth: int, count: int, repeat: int, done: Callable[..., None]
) -> tuple[list[tuple[Node, float]], dict[str, float]]:
    """Return each node's median ms, and the cost of observing.

    The two contexts alternate, so that a change in the machine's load affects both.
    """
    timers = [step_times(context, depth, count, outputs=1) for context in (plain, observed)]
    observed.describing = True
    for timer in timers:
        next(timer)
    nodes, observed.describing = observed.nodes, False
    totals, node_seconds = [], []
    for index in range(repeat):
        totals.append(tuple(map(next, timers)))
        node_seconds.append(observed.seconds)
        done((index + 1) / repeat)
    if {len(seconds) for seconds in node_seconds} != {len(nodes)}:
        raise DecodeError("The graph changed between equal passes, or Ctrl-C cut one short. Run it again.")
    medians = (1000 * np.median(node_seconds, axis=0)).tolist()
    plain_ms, observed_ms = (1000 * np.median(totals, axis=0)).tolist()
    cost = {"plain_ms": plain_ms, "observed_ms": observed_ms, "operations_ms": sum(medians)}
    return list(zip(nodes, medians, strict=True)), {**cost, "cost": observed_ms / plain_ms - 1}


def _row(node: Node, ms: float, phase: str, origin: Document) -> Document:
    backend = "cpu" if node.is_on_cpu else origin["backend"].lower()
    # Weights in one of the CPU's special buffers have kernels of their own.
    special = node.buffer.removeprefix("CPU_").lower() if node.is_on_cpu else ""
    source = f"ggml-{backend}" + (f"/{special}" if special in ("repack", "amx", "kleidiai") else "")
    return {
        "framework": "llama.cpp",
        "version": f"{origin['llama_cpp_version']}+{origin['llama_cpp_commit']}",
        "device": origin["cpu"] if node.is_on_cpu else origin["device"],
        "op_name": node.op,
        "kernel_source": "llamasrv" if node.has_own_kernel else source,
        "m": node.m,
        "n": node.n,
        "k": node.k,
        "quant_type": node.type,
        "latency_ms": round(ms, 6),
        "phase": phase,
        "tensor": node.tensor,
        "operand": node.operand,
    }


def _summary(rows: Sequence[Document]) -> list[Document]:
    """Sum similar nodes, such as the same matmul in each layer. The slowest of each phase comes first."""
    keys = ("phase", "op_name", "m", "n", "k", "quant_type", "kernel_source")
    groups = defaultdict(list)
    totals: dict[str, float] = defaultdict(float)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row["latency_ms"])
        totals[row["phase"]] += row["latency_ms"]
    summed = [
        {**dict(zip(keys, key, strict=True)), "calls": len(ms), "ms": sum(ms), "share": sum(ms) / totals[key[0]]}
        for key, ms in groups.items()
    ]
    return sorted(summed, key=lambda row: (row["phase"] != "prefill", -row["ms"]))


def section(document: Document) -> Section:
    bars, table, findings, notes = [], [], [], []
    for cost in document["observing"]:
        phase, spent, calls = cost["phase"], defaultdict[str, float](float), Counter[str]()
        for row in [row for row in document["operations"] if row["phase"] == phase]:
            names = f"{row['op_name']} {row['tensor']} {row['operand']}".lower()
            part = next(part for part, pattern in PARTS.items() if re.search(pattern, names))
            spent[part], calls[part] = spent[part] + row["latency_ms"], calls[part] + 1
        shares = sorted(((ms / sum(spent.values()), part) for part, ms in spent.items()), reverse=True)
        tone = "native" if phase == "prefill" else "python"
        bars += [Bar(f"{phase}: {part}", 100 * share, f"{share:.0%}", tone) for share, part in shares]
        table += [(f"{phase}: {part}", calls[part], f"{spent[part]:.3f}", f"{share:.1%}") for share, part in shares]
        findings.append(f"The largest part of {phase} is {shares[0][1]}, with {shares[0][0]:.0%}.")
        notes.append(
            f"Observing changes the pass by {cost['cost']:+.0%} in {phase}, from {cost['plain_ms']:.2f} to "
            f"{cost['observed_ms']:.2f} ms. The operations add up to {cost['operations_ms']:.2f} ms."
        )
    tables = [(("part of the model", "operations", "ms", "share"), table)]
    notes.append(f"{describe(document['provenance'])}.")
    return Section("Operations", " ".join(findings), tables, notes, bars, "% of the pass")
