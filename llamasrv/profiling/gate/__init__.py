"""The regression gate: the same tokens through native llama.cpp and through each layer of llamasrv."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from llamasrv import native
from llamasrv._options import StrictDict
from llamasrv._progress import progress
from llamasrv.api.options import LLMOptions
from llamasrv.errors import RequestError
from llamasrv.models import resolve
from llamasrv.native.bench import reference_loop
from llamasrv.profiling import documents
from llamasrv.profiling.documents import Document
from llamasrv.profiling.gate.baselines import Baseline
from llamasrv.profiling.gate.blocks import UNTIMED_TOKENS, BlockRunner, Times
from llamasrv.profiling.gate.layers import LayerSet, check_external_servers
from llamasrv.profiling.gate.revisions import DEFAULT_DEPTH, Revisions
from llamasrv.profiling.gate.verdicts import DRAFTING, FORWARD, GATED, KERNELS, MEAN, STEADY, Judge, RevisionJudge
from llamasrv.profiling.options import COMMAS, refuse, split
from llamasrv.profiling.report import save
from llamasrv.profiling.stats import CONFIDENCE, Interval
from llamasrv.recording.provenance import provenance

# Every layer has a KV cache of its own, so it is kept small.
DEFAULT_N_CTX = 2048

# The default model may change, and a stored baseline holds only for the model that it was measured on.
GATE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0"
_ONLY_AGAINST_NATIVE = ("lead", "against", "against_key", "baseline", "save_baseline", "prompt_tokens", "decode_tokens")

Rounds = Mapping[tuple[str, ...], Callable[[set[str]], Times]]
"""For each kind of round, its phases and the function that runs it on the given layers."""


class GateOptions(StrictDict, total=False):
    """The gate's own options. `compare` also takes those of `LLM`."""

    budget: Annotated[
        float,
        BeforeValidator(lambda given: given.removesuffix("%") if isinstance(given, str) else given),
        Field(default=5, ge=0, le=1000, description="The percentage by which a layer may be slower."),
    ]
    time_limit: Annotated[
        float, Field(default=85, gt=0, description="Seconds after which to give up, start-up included.")
    ]
    min_time: Annotated[float, Field(default=0, ge=0, description="Seconds to run for even if decided.")]
    against_rev: Annotated[
        str | None,
        Field(
            default=None, description="Compare the default path with this git revision or checkout, not with native."
        ),
    ]
    lead: Annotated[
        list[Annotated[float, Field(gt=0)]] | None,
        COMMAS,
        Field(default=None, min_length=2, max_length=2, description="The kernels' least speed-up, as PREFILL,DECODE."),
    ]
    against: Annotated[
        list[str],
        COMMAS,
        Field(
            default=[], description="llama-server binaries or OpenAI-compatible URLs to report too, joined by commas."
        ),
    ]
    against_key: Annotated[str | None, Field(default=None, description="The API key for those URLs.")]
    baseline: Annotated[Path | None, Field(default=None, description="Compare with this saved result's ratios.")]
    save_baseline: Annotated[
        Path | None, Field(default=None, description="Measure for the whole time limit, and save the result here.")
    ]
    prompt_tokens: Annotated[int, Field(default=32, ge=8, le=2**17, description="Tokens in a prefill block.")]
    decode_tokens: Annotated[int, Field(default=20, ge=1, le=4096, description="Timed tokens in a decode block.")]
    depth: Annotated[int, Field(default=1, ge=1, le=2**17, description="The KV depth at which decoding starts.")]


def compare(
    model: str | os.PathLike[str] = GATE_MODEL, *, out: str | os.PathLike[str] | None = None, **options: Any
) -> Document:
    """Measure until `verdict` is `pass` or `regression`, or else time is up and it is `undecided`.

    `options` are those of `GateOptions` and of `LLM`. `out` gets compare.json, compare.md and report.html.
    """
    gate, llm_options = split(GateOptions, options)
    refuse(llm_options, ["rpc"], "cannot be compared: a worker serves one process, and each layer is one. Leave it out")
    if revision := gate["against_rev"]:
        refuse(options, _ONLY_AGAINST_NATIVE, "is for a comparison with native, so it cannot go with against_rev")
        depth = gate["depth"] if options.get("depth") else DEFAULT_DEPTH
        judge, fields = _against_revision(revision, resolve(model), llm_options, depth, gate)
    else:
        judge, fields = _against_native(model, _layer_options(llm_options, gate), gate)
    document = documents.new(
        "compare",
        verdict=judge.verdict,
        budget=gate["budget"],
        confidence=CONFIDENCE,
        baseline=gate["baseline"] and str(gate["baseline"]),
        revision=revision,
        rows=[row.fields() for row in judge.rows],
        **fields,
        rounds=judge.rounds,
    )
    if gate["save_baseline"]:
        documents.write(gate["save_baseline"], {**document, "rounds": {}})
    return save(document, out)


def _against_revision(
    revision: str, path: Path, options: LLMOptions, depth: int, gate: GateOptions
) -> tuple[Judge, Document]:
    start = monotonic()
    # A process can be slow for life by chance, so a regression counts only if new processes show it again.
    for _ in range(2):
        judge, attempt_start = RevisionJudge(gate["budget"] / 100, {}), monotonic()
        with Revisions(revision, path, options, depth) as both:
            _run_rounds({(*STEADY, MEAN): both.steady, (DRAFTING,): both.drafting}, judge, gate, attempt_start)
        if judge.verdict != "regression":
            break
    fields = {"seconds": monotonic() - start, "notes": [], "workload": {"depth": depth}}
    return judge, fields | {"provenance": provenance(path, both.settings)}


def _against_native(model: str | os.PathLike[str], options: LLMOptions, gate: GateOptions) -> tuple[Judge, Document]:
    check_external_servers(gate["against"])
    baseline = Baseline(gate["baseline"]) if gate["baseline"] else None
    loop, path = reference_loop.PROGRAM.compiled(), resolve(model)
    start = monotonic()
    workload = {"depth": gate["depth"], "prompt_tokens": gate["prompt_tokens"], "decode_tokens": gate["decode_tokens"]}
    with native.Model(path, vocab_only=True) as vocab_model:
        blocks = BlockRunner(vocab_model.vocab, **workload)
    with LayerSet(path, blocks.piece) as layer_set:
        layer_set.start(options, loop)
        if gate["lead"] and KERNELS not in layer_set.layers:
            raise RequestError(f"There is no lead to hold. {layer_set.notes[-1]}", "lead")
        for target in gate["against"]:
            layer_set.add_external_server(target, gate["against_key"])
        # Hashing a large model takes many seconds, which do not count against the time limit.
        start_up = monotonic() - start
        origin = provenance(path, layer_set.settings)
        judge, notes = _new_judge(gate["budget"], baseline, KERNELS in layer_set.layers, origin, workload, gate["lead"])

        def of(wanted: set[str]) -> list[Any]:
            return [
                layer for name, layer in layer_set.layers.items() if name in wanted or name not in (*GATED, KERNELS)
            ]

        kinds: Rounds = {
            ("decode", "request", "decode wall", "decode forward"): lambda wanted: blocks.decode(of(wanted)),
            ("prefill", "prefill wall", "prefill forward"): lambda wanted: blocks.prefill(of(wanted)),
        }
        _run_rounds(kinds, judge, gate, monotonic() - start_up)
    notes = [*layer_set.notes, *notes]
    return judge, {"seconds": monotonic() - start, "notes": notes, "workload": workload, "provenance": origin}


def _layer_options(options: LLMOptions, gate: GateOptions) -> LLMOptions:
    """Return the options of `LLM` for the layers, without drafts, and with a context that fits the blocks."""
    if options.get("draft", "none") != "none":
        raise RequestError("The gate runs without drafts, which would hide overhead. Leave draft out.", "draft")
    needed = max(1 + gate["prompt_tokens"], gate["depth"] + gate["decode_tokens"] + UNTIMED_TOKENS) + 1
    n_ctx = options.get("n_ctx") or max(DEFAULT_N_CTX, needed)
    if n_ctx < needed:
        raise RequestError(f"The blocks need a context of {needed} tokens: raise n_ctx, or shorten them.", "n_ctx")
    return {"cache_ram": 0, **options, "n_ctx": n_ctx, "draft": "none"}


def _new_judge(
    budget: float,
    baseline: Baseline | None,
    has_kernels: bool,
    origin: dict[str, Any],
    workload: dict[str, int],
    lead: list[float] | None = None,
) -> tuple[Judge, list[str]]:
    """Return a judge with those ratios of the baseline that apply to this run, and the notes about the baseline."""
    ratios, notes = (baseline.ratios, baseline.caveats(origin, workload)) if baseline else ({}, [])
    if baseline and has_kernels and (note := baseline.why_not_for_kernels(origin, workload)):
        ratios = {(layer, phase): ratio for (layer, phase), ratio in ratios.items() if layer != KERNELS}
        notes.append(note)
    for phase, least in zip(FORWARD, lead or (), strict=False):
        # The budget is added to this ratio, which makes the limit the floor itself.
        floor = Interval(*[1 / least / (1 + budget / 100)] * 3)
        ratios = {**ratios, (KERNELS, phase): min(floor, ratios.get((KERNELS, phase), floor))}
    return Judge(budget / 100, ratios, has_kernels=has_kernels), notes


def _run_rounds(kinds: Rounds, judge: Judge, gate: GateOptions, start: float) -> None:
    """Run each kind of round in turn, after one to warm up, until there is a verdict or time is up.

    A layer drops out of a kind of round once it is decided there, which leaves the time to the undecided ones.
    """
    gated = judge.undecided_layers(judge.gated)
    for measure in kinds.values():
        measure(gated)
    limit = gate["time_limit"]
    min_time = limit if gate["save_baseline"] else gate["min_time"]
    with progress("Comparing", limit) as report:
        while True:
            for phases, measure in kinds.items():
                if wanted := gated if monotonic() - start < min_time else judge.undecided_layers(phases):
                    judge.add(measure(wanted))
            report(elapsed := monotonic() - start)
            if elapsed >= limit or (elapsed >= min_time and judge.verdict != "undecided"):
                return
