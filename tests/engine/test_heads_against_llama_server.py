"""With the same files and the same draft length, each head drafts as it does in llama-server."""

import pytest

from llamasrv import LLM
from llamasrv.profiling import servers
from tests.engine.drafting import always_draft
from tests.support import tiny_heads
from tests.support.baseline import NEEDS_BASELINE, baseline  # noqa: F401
from tests.support.tiny_runs import words

pytestmark = NEEDS_BASELINE
PROMPTS = [words(seed, 10 + 30 * seed) for seed in range(8)]
N_TOKENS, LENGTH = 100, 3


@pytest.mark.parametrize("head", tiny_heads.HEADS)
def test_the_text_and_the_acceptance_are_llama_servers(baseline, tmp_path, head):  # noqa: F811
    target, drafter, kind = tiny_heads.write_with_head(tmp_path, head)
    flags = ["--spec-type", kind, "--spec-draft-n-max", str(LENGTH), *(["-md", str(drafter)] if drafter else [])]
    request = {"n_predict": N_TOKENS, "temperature": 0, "cache_prompt": False, "return_tokens": True}
    command = [str(baseline / "llama-server"), "-m", str(target), "--port", "{port}", "-t", "1", "-np", "8", *flags]
    command += ["--flash-attn", "off"]  # Its sums are in half precision, and depend on the size of the batch.
    with servers.serving("llama-server", command) as (_, client):
        # In a used slot, its MTP head would pair the first token with the last hidden state of the request before.
        theirs = [
            client.call("/completion", request | {"prompt": p, "id_slot": slot}) for slot, p in enumerate(PROMPTS)
        ]
    with LLM(target, n_threads=1, own_kernels=False, flash_attn=False, draft=str(drafter or "mtp")) as llm:
        always_draft(llm, LENGTH)
        ours = [llm.complete(prompt, max_tokens=N_TOKENS, temperature=0, cache_prompt=False) for prompt in PROMPTS]
    counts = [(result.tokens, result.timings.drafted, result.timings.accepted) for result in ours]
    expected = [(one["tokens"], one["timings"]["draft_n"], one["timings"]["draft_n_accepted"]) for one in theirs]
    # Rounding may tip one close choice, after which a reply goes its own way.
    assert sum(a == b for a, b in zip(counts, expected, strict=True)) >= len(PROMPTS) - 1
    assert len({accepted for _, _, accepted in counts}) > 2, "the counts would say little"
