"""The regression gate: the same tokens through native llama.cpp and through each layer of llamasrv."""

from __future__ import annotations

import os
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, with_config
from typing_extensions import TypedDict

from llamasrv import native
from llamasrv.api.options import LLMOptions
from llamasrv.errors import RequestError
from llamasrv.models import DEFAULT_MODEL, resolve
from llamasrv.native import _loop
from llamasrv.native._options import STRICT_KEYS
from llamasrv.profiling import documents
from llamasrv.profiling.documents import Document
from llamasrv.profiling.gate import summary
from llamasrv.profiling.gate.baselines import Baseline
from llamasrv.profiling.gate.blocks import UNTIMED, Blocks
from llamasrv.profiling.gate.rungs import Ladder, check_rivals
from llamasrv.profiling.gate.verdicts import GATED, Evidence
from llamasrv.profiling.intervals import CONFIDENCE
from llamasrv.profiling.options import COMMAS, refuse, split
from llamasrv.profiling.provenance import provenance
from llamasrv.profiling.report import write_report

WARM_UP_ROUNDS = 1
# Every rung has a KV cache of its own, so it is kept small.
USUAL_CONTEXT = 2048


@with_config(STRICT_KEYS)
class GateOptions(TypedDict, total=False):
    budget: Annotated[
        float,
        BeforeValidator(lambda given: given.removesuffix("%") if isinstance(given, str) else given),
        Field(default=5, ge=0, le=1000, description="The percentage by which a rung may be slower."),
    ]
    time_limit: Annotated[
        float, Field(default=85, gt=0, description="Seconds after which to give up, start-up included.")
    ]
    min_time: Annotated[float, Field(default=0, ge=0, description="Seconds to go on for even if decided.")]
    against: Annotated[
        list[str],
        COMMAS,
        Field(
            default=[], description="llama-server binaries or OpenAI-compatible URLs to report too, joined by commas."
        ),
    ]
    against_key: Annotated[str | None, Field(default=None, description="The API key for those URLs.")]
    baseline: Annotated[Path | None, Field(default=None, description="Hold this saved result's ratios, not parity.")]
    save_baseline: Annotated[
        Path | None, Field(default=None, description="Measure for the whole time limit, and save the result here.")
    ]
    prompt_tokens: Annotated[int, Field(default=32, ge=8, le=2**17, description="Tokens in a prefill block.")]
    decode_tokens: Annotated[int, Field(default=20, ge=1, le=4096, description="Timed tokens in a decode block.")]
    depth: Annotated[int, Field(default=1, ge=1, le=2**17, description="The KV depth at which decoding starts.")]


def compare(
    model: str | os.PathLike[str] = DEFAULT_MODEL, *, out: str | os.PathLike[str] | None = None, **options: Any
) -> Document:
    """Measure until `verdict` is `pass` or `regression`, or else time is up and it is `undecided`.

    `options` are those of `GateOptions` and of `LLM`. Writes compare.json and compare.md under `out`.
    """
    gate, llm_options = split(GateOptions, options)
    refuse(llm_options, ["rpc"], "cannot be compared: a worker serves one process, and each rung is one. Leave it out")
    llm_options = _without_shortcuts(llm_options, gate)
    check_rivals(gate["against"])
    baseline = Baseline(gate["baseline"]) if gate["baseline"] else None
    loop, path = _loop.PROGRAM.compiled(), resolve(model)
    start = monotonic()
    workload = {"depth": gate["depth"], "prompt_tokens": gate["prompt_tokens"], "decode_tokens": gate["decode_tokens"]}
    with native.Model(path, vocab_only=True) as words:
        blocks = Blocks(words.vocab, **workload)
    evidence = Evidence(gate["budget"] / 100, baseline.ratios if baseline else {})
    with Ladder(path, blocks.piece) as ladder:
        ladder.start(llm_options, loop)
        for rival in gate["against"]:
            ladder.add_rival(rival, gate["against_key"])
        _sample(ladder, blocks, evidence, gate, start)
    origin = provenance(path, ladder.settings)
    document = documents.new(
        "compare",
        verdict=evidence.verdict,
        budget=gate["budget"],
        confidence=CONFIDENCE,
        baseline=gate["baseline"] and str(gate["baseline"]),
        seconds=monotonic() - start,
        rows=[row.fields() for row in evidence.rows],
        notes=baseline.caveats(origin, workload) if baseline else [],
        workload=workload,
        provenance=origin,
        rounds=evidence.rounds,
    )
    if gate["save_baseline"]:
        documents.write(gate["save_baseline"], {**document, "rounds": {}})
    if out is not None:
        documents.write(Path(out) / "compare.json", document)
        documents.write_text(Path(out) / "compare.md", summary.markdown(document))
        write_report(out)
    return document


def _without_shortcuts(options: LLMOptions, gate: GateOptions) -> LLMOptions:
    if options.get("draft", "none") != "none":
        raise RequestError("The gate runs without drafts, which would hide overhead. Leave draft out.", "draft")
    if options.get("own_kernels"):
        message = "The gate runs on llama.cpp's kernels, as ours would hide overhead. Leave own_kernels out."
        raise RequestError(message, "own_kernels")
    needed = max(1 + gate["prompt_tokens"], gate["depth"] + gate["decode_tokens"] + UNTIMED) + 1
    n_ctx = options.get("n_ctx") or max(USUAL_CONTEXT, needed)
    if n_ctx < needed:
        raise RequestError(f"The blocks need a context of {needed} tokens: raise n_ctx, or shorten them.", "n_ctx")
    return {"cache_ram": 0, **options, "n_ctx": n_ctx, "draft": "none", "own_kernels": False}


def _sample(ladder: Ladder, blocks: Blocks, evidence: Evidence, gate: GateOptions, start: float) -> None:
    """A rung leaves a kind of round once it is decided there, so that the time goes to what is still open."""
    kinds = {blocks.decode: ("decode", "request", "decode wall"), blocks.prefill: ("prefill", "prefill wall")}
    for measure in [*kinds] * WARM_UP_ROUNDS:
        measure(list(ladder.rungs.values()))
    limit = gate["time_limit"]
    least = limit if gate["save_baseline"] else gate["min_time"]
    with documents.progress("Comparing with native", limit) as report:
        while True:
            for measure, phases in kinds.items():
                if wanted := set(GATED) if monotonic() - start < least else evidence.open_rungs(phases):
                    rungs = [rung for name, rung in ladder.rungs.items() if name in wanted or name not in GATED]
                    evidence.add(measure(rungs))
            report(elapsed := monotonic() - start)
            if elapsed >= limit or (elapsed >= least and evidence.verdict != "undecided"):
                return
