"""Gives the result of `quality` in words, tables and bars."""

from __future__ import annotations

from llamasrv.profiling.accuracy.sides import PLAIN
from llamasrv.profiling.documents import Document
from llamasrv.profiling.sections import Bar, Section, Table
from llamasrv.recording.provenance import describe

EXIT_CODES = {"pass": 0, "worse": 1}
LEGEND = (
    "Scores are right answers. A win is a task that only llamasrv got right, and a loss one that only the reference "
    "did. The difference and its interval are in percentage points."
)
PLAIN_LIMITS = (
    "The reference is llamasrv's plain path: llama.cpp's kernels, no drafts and no prefix cache. It shares llamasrv's "
    "chat templates, grammars, forced tokens, sampling and tool parsing, so it cannot catch a fault in those. "
    "To check them too, pass --against with the path of llama-server."
)
LLAMA_SERVER_LIMITS = (
    "The reference is llama-server. It also runs on llama.cpp, so it cannot catch a fault in that or in the model file."
)


def _reference_name(document: Document) -> str:
    name: str = document["reference"]["name"]
    return "the plain path" if name == PLAIN else name


def tables(document: Document) -> list[Table]:
    """Return the columns and rows of the scores, and of any divergences."""
    interval = f"{document['confidence']:.0%} interval"
    sides = "llamasrv", _reference_name(document).removeprefix("the ")
    columns = ["kind", "tasks", *sides, "wins", "losses", "difference", interval, "verdict"]
    scores = [
        [
            *(row[key] for key in ("kind", "tasks", "right", "reference_right", "wins", "losses")),
            f"{100 * row['difference']:+.1f}",
            f"{100 * row['low']:+.1f} to {100 * row['high']:+.1f}",
            row["verdict"],
        ]
        for row in document["rows"]
    ]
    divergences = [
        [
            *(row[key] for key in ("subject", "against", "tokens")),
            f"{row['mean_kl']:.2g}",
            f"{row['max_kl']:.2g}",
            f"{row['top_token_agreement']:.1%}",
        ]
        for row in document["divergences"]
    ]
    divergence_columns = ["logits of", "against", "tokens", "mean KL", "max KL", "same top token"]
    return [(columns, scores), (divergence_columns, divergences)] if divergences else [(columns, scores)]


def headline(document: Document) -> str:
    """Return the verdict as a sentence that names the kinds of task that caused it."""
    if worse := [row["kind"] for row in document["rows"] if row["verdict"] == "worse"]:
        return f"Worse: llamasrv is below {_reference_name(document)} beyond noise on {', '.join(worse)}."
    return f"Pass: llamasrv is below {_reference_name(document)} beyond noise on no kind of task."


def section(document: Document) -> Section:
    limits = PLAIN_LIMITS if document["reference"]["name"] == PLAIN else LLAMA_SERVER_LIMITS
    notes = [limits, *document["notes"], LEGEND, f"{describe(document['provenance'])}, seed {document['seed']}."]
    bars = [
        Bar(f"{row['kind']}: {side}", row[key], f"{row[key]} of {row['tasks']}", tone)
        for row in document["rows"]
        for side, key, tone in (("llamasrv", "right", row["verdict"]), ("reference", "reference_right", None))
    ]
    return Section("Answer quality", headline(document), tables(document), notes, bars, "right answers")
