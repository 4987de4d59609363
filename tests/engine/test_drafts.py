import math
import random
import secrets
from array import array
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasrv import LLM, Gbnf, Regex, native
from llamasrv.engine.spec.cost_model import MAX_BATCH, TILED, CostModel
from llamasrv.engine.spec.draft_length import best_length_alone, best_length_batched
from llamasrv.engine.spec.proposers import ngram
from llamasrv.engine.spec.proposers.ngram_index import MAX_VECTORIZED_TOKENS, NgramIndex
from llamasrv.engine.spec.proposers.vocab_mapping import VocabMapping
from llamasrv.errors import LlamasrvError
from llamasrv.loading import files
from llamasrv.models import downloaded
from llamasrv.native.sampling.sampler import BatchSampler
from llamasrv.server.run import _describe_drafts
from tests.engine.drafting import always_draft, draft_from, make_drafts_free
from tests.support.tiny_runs import assert_same_tokens

GREEDY = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
PROMPT = random.Random(0).choices(range(3, 280), k=30)


@pytest.fixture
def small(tiny):
    with LLM(tiny(), n_threads=1, n_ctx=512, draft="ngram") as llm:
        yield make_drafts_free(llm)


@given(st.lists(st.integers(0, 5), max_size=200), st.lists(st.integers(0, 5), min_size=1, max_size=30))
def test_the_index_finds_true_matches_however_it_was_built(tokens, context):
    at_once, one_by_one = NgramIndex(12), NgramIndex(12)
    at_once.extend(tokens)
    for token in tokens:
        one_by_one.extend([token])
    found = at_once.matches(context)
    assert found == one_by_one.matches(context)
    assert bool(found) == (context[-1] in tokens[:-1])
    for length, position in found:
        assert tokens[position - length : position] == context[-length:]


def test_the_draft_length_follows_a_cost_that_is_not_monotonic():
    costs = np.interp(range(17), [1, 2, 3, 4, 8, 16], [11.1, 15.5, 19.2, 17.5, 26, 41.5])

    def count(prob, size=1):
        gains = [prob**depth for depth in range(1, 17 - size)]
        return best_length_batched(gains, size, costs)

    assert [count(prob) for prob in (0.2, 0.5, 0.99)] == [0, 3, 15]
    assert count(0.5, size=8) == 0, "under load the same draft no longer pays"


@given(st.floats(0.05, 0.99), st.floats(0.05, 0.99), st.integers(1, 8))
def test_a_lone_sequence_never_drafts_below_the_break_even(first, later, size):
    batch_costs = CostModel(TILED).at(0)
    accept_probs = [first * later**depth for depth in range(20)]
    assert first >= batch_costs.break_even_alone[size] or not best_length_alone(accept_probs, size, batch_costs.costs)


def test_a_lone_sequence_lets_the_model_sample_a_doubtful_token_before_a_long_draft():
    costs = [1, 1, *(1.5 + 0.22 * size for size in range(2, 33))]
    doubtful = [0.5 * 0.97**depth for depth in range(20)]
    assert best_length_batched(doubtful, 1, costs) > 0, "this step alone would gain"
    assert best_length_alone(doubtful, 1, costs) == 0
    assert best_length_alone([prob * 1.94 for prob in doubtful], 1, costs) > 8


def test_costs_are_learned_through_drift_and_outliers():
    truth = {1: 1, 2: 1.6, 4: 2.8, 16: 7.8}
    noise, costs, level = random.Random(0), CostModel(TILED), 0.01
    for _ in range(3000):
        size, level = noise.choice([1, 1, 2, 4, 16]), level * math.exp(noise.gauss(0, 0.02))
        stall = 5 if noise.random() < 0.02 else 1
        costs.observe(size, 0, level * truth[size] * stall * noise.lognormvariate(0, 0.08))
    batch_costs = costs.at(0)
    assert [batch_costs.costs[size] for size in (2, 4, 16)] == pytest.approx([1.6, 2.8, 7.8], rel=0.12)
    assert len(batch_costs.costs) == MAX_BATCH + 1


def test_an_earlier_output_drafts_the_next_but_not_across_salts(small):
    first, again, apart = (small.complete(PROMPT, **GREEDY, cache_salt=salt) for salt in ("a", "a", "b"))
    assert first.tokens == again.tokens == apart.tokens
    assert again.timings.passes < 10 < apart.timings.passes


def test_history_stays_under_its_cap(small, monkeypatch):
    monkeypatch.setattr(ngram, "MAX_HISTORY_TOKENS", 128)
    for index in range(60):
        small.complete([3 + index], **GREEDY, cache_salt=str(index // 8 if index < 40 else index))
    histories = small.runtime.engine._stepper.speculation.proposers[1]._histories
    assert len(histories) == ngram.MAX_HISTORY_SCOPES
    assert max(len(history.tokens) for history in histories.values()) <= 128


@pytest.mark.parametrize("drafter", ["the likeliest reply", "a model that shares the sampler's noise"])
def test_sampling_keeps_its_distribution(tiny, monkeypatch, drafter):
    """A chi-squared test of drafted three-token replies against their exact probabilities."""
    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)
    has_model = drafter.startswith("a model")
    options, draws = {"temperature": 0.5, "top_k": 2, "top_p": 1, "min_p": 0, "max_tokens": 3}, 1280
    with (
        LLM(tiny(), n_threads=1, n_parallel=4, draft=str(tiny()) if has_model else "none") as llm,
        llm.model.context(n_threads=1) as context,
    ):
        exact = {(): 1.0}
        for _ in range(3):
            for reply, prob in [(reply, exact.pop(reply)) for reply in list(exact)]:
                with context.slot() as slot:
                    logits = slot.eval([*PROMPT, *reply])
                best = np.argsort(-logits)[:2]
                weights = np.exp(logits[best] / 0.5)
                exact |= {(*reply, int(t)): prob * w / weights.sum() for t, w in zip(best, weights, strict=True)}
        always_draft(llm, 2) if has_model else draft_from(llm, max(exact, key=exact.get))
        seeds = [None if has_model else seed for seed in range(draws // 128)]
        results = [llm.complete(PROMPT, **options, n=128, seed=seed) for seed in seeds]
    assert 0 < sum(r.timings.accepted for r in results) < sum(r.timings.drafted for r in results)
    seen = Counter(tuple(choice.tokens) for result in results for choice in result.choices)
    assert seen.keys() <= exact.keys()
    # The 99.9th percentile with seven degrees of freedom.
    assert sum((seen[reply] - draws * p) ** 2 / (draws * p) for reply, p in exact.items()) < 24.32


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 3, "temperature": 1, "repeat_penalty": 1.3, "dry_multiplier": 0.8},
        {"seed": 3, "temperature": 1, "mirostat": 2},
        {"output": Regex("[a-f]{5}-fixed-[a-f]{20}")},
        {"output": Regex("[a-f]{5}-fixed-[a-f]{20}"), "logprobs": 2},
        {"max_tokens": 7},
    ],
)
def test_options_hold_with_drafts(tiny, options):
    # A GPU's rounding could change a sampled token, which no reference can tell from a fault.
    with LLM(tiny(), n_threads=1, draft="none", device="none") as llm:
        plain = llm.complete(PROMPT, **GREEDY | options)
        drafted = draft_from(llm, plain.tokens).complete(PROMPT, **GREEDY | options)
    assert drafted.timings.accepted
    assert (drafted.tokens, drafted.text, drafted.finish_reason) == (plain.tokens, plain.text, plain.finish_reason)
    assert [e.logprob for e in drafted.logprobs] == pytest.approx([e.logprob for e in plain.logprobs], abs=0.01)


def test_a_stop_inside_an_accepted_draft_ends_the_reply_there(small):
    form = {"output": Gbnf("root ::= [a-z]{30}"), **GREEDY}
    whole = small.complete(PROMPT, **form)
    stop = whole.text[11:14]
    cut = draft_from(small, whole.tokens).complete(PROMPT, **form, stop=stop)
    assert (cut.text, cut.stop_string) == (whole.text.partition(stop)[0], stop)
    assert cut.usage.completion_tokens == len(cut.text) + 3


def test_drafts_survive_preemption_and_a_full_context(tiny):
    prompts = [[3 + index, *PROMPT * 3] for index in range(3)]
    with LLM(tiny(), n_threads=1, n_ctx=256) as llm:
        alone = [llm.complete(prompt, **GREEDY | {"max_tokens": None}).tokens for prompt in prompts]
        together = make_drafts_free(llm).complete(prompts, **GREEDY | {"max_tokens": None})
        assert llm.runtime.engine._stepper.scheduler.preemptions
    assert together.timings.accepted
    for prompt, choice, tokens in zip(prompts, together.choices, alone, strict=True):
        assert_same_tokens(tiny(), prompt, choice.tokens, tokens)
    assert {len(tokens) for tokens in alone} == {256 - 91}


def test_a_seeded_request_has_the_same_batches_and_bits_after_other_traffic(llm, monkeypatch):
    monkeypatch.setattr(llm.runtime.engine._stepper.scheduler, "is_invariant", False)
    prompt = "Repeat this list twice: " + ", ".join(f"item {index % 7}" for index in range(60))

    def run():
        steps = []
        with llm.runtime.engine.observed(steps.append):
            result = llm.chat(prompt, seed=0, max_tokens=16, logprobs=0)
        return [step.work[0][1:5] for step in steps], [entry.logprob for entry in result.logprobs]

    first_batches, first_bits = run()
    llm.batch([prompt, "Hello"], max_tokens=6)
    batches, bits = run()
    assert bits == first_bits
    assert batches == first_batches[1:], "only the first whole chunk is reused"


def test_a_prediction_is_drafted_and_counted(llm):
    question, options = "Name the planets in the solar system.", {"temperature": 0, "max_tokens": 12}
    right = llm.chat(question, **options, cache_salt="p").text
    result = llm.chat(question, **options, prediction=right + " And some more")
    assert result.text == right
    assert (result.usage.accepted_prediction_tokens, result.usage.rejected_prediction_tokens) == (12, 3)


@pytest.mark.parametrize("draft", ["itself", "layers:3", "ngram, itself"])
def test_a_model_drafts(tiny, tmp_path, monkeypatch, draft):
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    with LLM(tiny(), n_threads=1, draft="none") as plain:
        expected = plain.complete(PROMPT, **GREEDY).tokens
    with LLM(tiny(), n_threads=1, draft=draft.replace("itself", str(tiny()))) as llm:
        results = [make_drafts_free(llm).complete(PROMPT, **GREEDY) for _ in range(2)]
    for result in results:
        assert_same_tokens(tiny(), PROMPT, result.tokens, expected)
        assert result.timings.accepted >= (25 if "itself" in draft else 1)


def test_a_draft_model_that_knows_the_samplers_noise_is_accepted_more_often(tiny, monkeypatch):
    def acceptance():
        with LLM(tiny(), n_threads=1, draft=str(tiny())) as llm:
            timings = always_draft(llm, 1).complete(PROMPT, max_tokens=300, top_k=8, ignore_eos=True).timings
        return timings.accepted / timings.drafted

    monkeypatch.setattr(secrets, "randbits", random.Random(0).getrandbits)
    assert acceptance() > 0.8
    monkeypatch.setattr(BatchSampler, "share_noise", lambda _: None)
    assert acceptance() < 0.5


def test_a_prefill_does_not_stop_the_drafts_of_a_stream(tiny):
    long_prompt, steps = random.Random(1).choices(range(3, 280), k=400), []
    with LLM(tiny(), n_threads=1, n_batch=64, draft=str(tiny())) as llm, llm.runtime.engine.observed(steps.append):
        alone = make_drafts_free(llm).complete(PROMPT, **GREEDY)
        together = llm.complete([PROMPT, long_prompt], **GREEDY)
    assert_same_tokens(tiny(), PROMPT, together.choices[0].tokens, alone.tokens)
    assert sum(part.accepted for step in steps if any(w.is_prefill for w in step.work) for part in step.work) >= 10


def test_a_draft_model_drafts_for_all_sequences_in_each_of_its_passes(tiny, monkeypatch):
    with LLM(tiny(), n_threads=1, draft=str(tiny())) as llm:
        context, sizes = always_draft(llm, 2).runtime.engine._stepper.speculation.models[0]._context, []
        run = context.run
        monkeypatch.setattr(context, "run", lambda inputs: sizes.append(len(inputs)) or run(inputs))
        result = llm.complete([[token, *PROMPT] for token in range(3, 11)], **GREEDY)
    assert result.timings.accepted > 0.9 * result.timings.drafted
    assert Counter(sizes).most_common(1)[0][0] == 8


def test_a_smaller_downloaded_model_of_the_same_vocabulary_is_paired(tiny, model_path, tmp_path, monkeypatch):
    monkeypatch.setattr(downloaded, "hub_cache", lambda: tmp_path / "hub")
    monkeypatch.setenv("LLAMASRV_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(files, "MIN_TARGET_BYTES", 0)
    monkeypatch.setattr(files, "MIN_SIZE_RATIO", 0.9)
    for repository, kind in {
        "org--other-vocabulary": "tiles",
        "org--recurrent": "recurrent",
        "org--small": "uneven",
    }.items():
        (snapshot := tmp_path / "hub" / f"models--{repository}" / "snapshots" / "abc").mkdir(parents=True)
        (snapshot / "model-F32.gguf").symlink_to(tiny(kind))
    for draft, expected in {
        "auto": "ngram,recycle,org/small:F32",
        "ngram": "ngram",
        "auto,layers:1": "ngram,recycle,layers:1",
    }.items():
        with LLM(tiny(), n_threads=1, draft=draft) as llm:
            assert llm.options["draft"] == expected
            assert ("already downloaded" in _describe_drafts(llm, draft)) == (draft == "auto")
    monkeypatch.setattr(files, "MIN_SIZE_RATIO", 6)
    with LLM(tiny(), n_threads=1) as llm:
        assert llm.options["draft"] == "ngram,recycle"


def test_a_model_with_another_vocabulary_drafts_by_way_of_text(model_path, tiny):
    with LLM(model_path, n_ctx=256, draft=str(tiny())) as llm:
        result = make_drafts_free(llm).complete("The capital of France is", temperature=0, max_tokens=4)
    assert result.timings.drafted
    assert result.text.startswith(" Paris")


def test_vocab_mapping_keeps_the_text(model, upstream):
    text = "Größe: 12,5 m² — 日本語 🦩 and then\n    some code(x)"
    with native.Model(upstream / "models/ggml-vocab-llama-spm.gguf", vocab_only=True) as other:
        mapping, tokens = VocabMapping(model.vocab, other.vocab, by_text=True), model.vocab.encode(text)
        for end in range(1, len(tokens) + 1):
            mapping.sync(array("i", tokens[:end]))
        assert b"".join(map(other.vocab.piece, mapping.tokens)).decode() == "<s>" + text
        assert mapping.to_target(other.vocab.encode("then some", add_special=False)) == model.vocab.encode(" then some")


@pytest.mark.parametrize("draft", ["", "ngram,none", "layers:x", "layers:0", "layers:4", "./absent.gguf", "mtp"])
def test_a_bad_draft_option_says_what_it_takes(tiny, draft):
    with pytest.raises(LlamasrvError, match="layers:N"):
        LLM(tiny(), draft=draft, n_threads=1)


def test_a_long_text_is_indexed_as_it_is_token_by_token():
    tokens = [index * index % 97 for index in range(2 * MAX_VECTORIZED_TOKENS + 5)]
    at_once, singly = NgramIndex(table_bits=12), NgramIndex(table_bits=12)
    at_once.extend(tokens)
    for token in tokens:
        singly.extend([token])
    assert vars(at_once) == vars(singly)
