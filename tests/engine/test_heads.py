"""Draft heads: MTP, EAGLE-3 and DFlash. `test_heads_against_llama_server.py` checks what they draft."""

import re

import pytest

from llamasrv import LLM, Regex
from llamasrv.errors import ModelError
from llamasrv.native.speculative.heads import MTP_ARCHITECTURES
from tests.engine.drafting import always_draft
from tests.support import tiny_heads
from tests.support.tiny_runs import assert_same_tokens, words

GREEDY = {"max_tokens": 60, "temperature": 0}


@pytest.fixture(scope="module", params=tiny_heads.HEADS)
def files(request, tmp_path_factory):
    return tiny_heads.write_with_head(tmp_path_factory.mktemp("head"), request.param)[:2]


def with_head(files, **options):
    target, head = files
    return always_draft(LLM(target, n_threads=1, draft=str(head or "mtp"), **options), 3)


def drafts_of(llm, prompt, **options):
    """Return a reply, and the draft of each of its steps."""
    controller, drafts = llm.runtime.engine._stepper.speculation, []
    controller.observe = lambda chunks: [drafts.append(chunks[0].draft), type(controller).observe(controller, chunks)]
    result = llm.complete(prompt, **GREEDY, **options)
    return result, [draft for draft in drafts if draft]


@pytest.mark.parametrize("options", [{}, {"output": Regex("[w-z]{9}-forced-[w-z]{30}")}], ids=["plain", "grammar"])
@pytest.mark.slow
def test_the_text_is_that_without_drafts_alone_and_in_a_batch(files, caplog, options):
    prompts = [words(seed, length) for seed, length in enumerate([1, 7, 40, 150, 300])]
    with LLM(files[0], n_threads=1, draft="none") as llm:
        expected = [llm.complete(prompt, **GREEDY, **options).tokens for prompt in prompts]
    with with_head(files, n_batch=64) as llm:
        alone = [llm.complete(prompt, **GREEDY, **options) for prompt in prompts]
        together = llm.complete(prompts, **GREEDY, **options, cache_salt="apart")
    for prompt, tokens, *replies in zip(prompts, expected, alone, together.choices, strict=True):
        for reply in replies:
            assert_same_tokens(files[0], prompt, reply.tokens, tokens)
    assert 0 < together.timings.accepted < together.timings.drafted
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("route", ["trim", "copy", "eviction"])
def test_the_heads_cache_follows_the_targets(files, route):
    prompt = words(1, 200)
    with with_head(files, n_ctx=512) as llm:
        _, cold = drafts_of(llm, prompt)
    with with_head(files, n_ctx=512) as llm:
        # A longer reply is not discarded for a new prompt, which then shares its cells.
        llm.complete(prompt, **GREEDY | {"max_tokens": 2 if route == "trim" else 40})
        if route == "eviction":
            llm.complete(words(2, 440), **GREEDY)
            assert llm.runtime.engine.stats().host_cache_bytes
        result, warm = drafts_of(llm, prompt)
    assert result.usage.cached_tokens >= 190
    assert warm == cold


def test_mtp_layers_are_used_by_default_and_else_not_loaded(tmp_path):
    path = tiny_heads.write_mtp(tmp_path / "mtp.gguf")
    with LLM(path, n_threads=1) as default, LLM(path, n_threads=1, draft="ngram") as without:
        assert default.options["draft"] == "ngram,recycle,mtp"
        assert (default.model._loads_mtp, without.model._loads_mtp) == (True, False)
    with LLM(tiny_heads.write_mtp(tmp_path / "stripped.gguf", head=False), n_threads=1) as llm:
        assert llm.options["draft"] == "ngram,recycle"


@pytest.mark.parametrize(
    ("kind", "head", "message"),
    [
        ("attention", {"layers": (1, 2, 9)}, r"reads layers \[1, 2, 9\]"),
        ("attention", {"width": 32}, "states of 32 values"),
        ("window", {}, "layer input"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tiny, tmp_path, kind, head, message):
    with pytest.raises(ModelError, match=message):
        LLM(tiny(kind), n_threads=1, draft=str(tiny_heads.write_eagle3(tmp_path / "head.gguf", **head)))


def test_a_head_is_refused_as_the_model(tmp_path):
    for path in tiny_heads.write_dflash(tmp_path / "a.gguf"), tiny_heads.write_mtp(tmp_path / "b.gguf", trunk=False):
        with pytest.raises(ModelError, match="is a draft head"):
            LLM(path, n_threads=1)


def test_the_architectures_with_an_mtp_graph_are_llama_cpps(upstream):
    names = dict(re.findall(r'LLM_ARCH_(\w+),\s+"([^"]+)"', (upstream / "src/llama-arch.cpp").read_text()))
    classes = re.findall(r"case LLM_ARCH_(\w+):\s+return new (\w+)", (upstream / "src/llama-model.cpp").read_text())
    sources = "".join(
        text for path in (upstream / "src/models").glob("*.cpp") if "DECODER_MTP" in (text := path.read_text())
    )
    assert {names[arch] for arch, name in classes if f"{name}::build_arch_graph" in sources} == MTP_ARCHITECTURES
