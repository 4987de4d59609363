"""What keeps a device busy: the host's work overlaps the pass, and long prompts are kept apart from decoding."""

import pytest

from llamasrv import Regex
from llamasrv.api.streams import Stream
from llamasrv.constraints.guided import Guided
from llamasrv.engine.sched.prefill_split import PrefillSplit
from llamasrv.engine.spec.proposers import ngram
from llamasrv.errors import DecodeError
from llamasrv.native import raw
from tests.engine.drafting import draft_from
from tests.support.tiny_runs import GREEDY, assert_as_uncached, assert_same_tokens, open_llm, words


def overlapping(llm):
    """Make the engine behave as on a GPU, and return a list that says whether a forward pass is under way."""
    runner, in_pass = llm.runtime.engine._stepper.runner, []
    launch, wait = runner.launch, runner.wait
    runner.is_asynchronous = True
    runner.launch = lambda *given: (launch(*given), in_pass.append(True))[0]
    runner.wait = lambda: (wait(), in_pass.clear())
    return in_pass


def spy(monkeypatch, owner, name, in_pass):
    """Return a list that gets, for each call of a function, whether a forward pass was under way."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **more: calls.append(bool(in_pass)) or function(*given, **more))
    return calls


@pytest.mark.parametrize("kind", ["attention", "window", "qwen35"])
@pytest.mark.parametrize("more", [{}, {"stop": "e"}, {"output": Regex("[a-z]{30}")}, {"logprobs": 2}, {"n": 3}])
def test_overlap_changes_no_reply(tiny, kind, more):
    def reply(llm):
        with llm.stream_complete(words(1, 90), max_tokens=40, seed=3, **more) as stream:
            text = "".join(stream) if "n" not in more else None
        return text, [(choice.tokens, choice.text, choice.finish_reason) for choice in stream.result.choices]

    with open_llm(tiny(kind), stream_interval=0, draft="ngram") as llm:
        llm.runtime.engine._stepper.runner.is_asynchronous = False
        expected = reply(llm)
        overlapping(llm)
        assert reply(llm) == expected


def test_all_but_the_first_and_last_token_are_sent_during_the_next_pass(tiny, monkeypatch):
    with open_llm(tiny(), stream_interval=0) as llm:
        processor, steps = (
            llm.runtime.input_processor.completion(words(1, 9), None, {"max_tokens": 6, "ignore_eos": True}),
            [],
        )
        posts = spy(monkeypatch, processor.handle.output_queue, "post", overlapping(llm))
        with llm.runtime.engine.observed(steps.append):
            llm.runtime.engine.submit(processor.handle)
            assert len(Stream(llm, processor).result.tokens) == 6
    assert posts == [False, True, True, True, True, False]
    assert all(0 < step.launch + step.overlap <= step.decode for step in steps)


def test_masks_and_the_prompts_index_are_made_during_the_pass(tiny, monkeypatch):
    with open_llm(tiny(), draft="ngram") as llm:
        in_pass, masks, compute = overlapping(llm), [], Guided._next_bitmask
        monkeypatch.setattr(Guided, "_next_bitmask", lambda g: masks.append((bool(in_pass), g._bitmask)) or compute(g))
        indexed = spy(monkeypatch, ngram, "build_index", in_pass)
        llm.complete(words(1, 9), max_tokens=2, output=Regex("[a-z]{30}"))
    assert [was_in_pass for was_in_pass, ready in masks if ready is None] == [True, True]
    assert indexed == [True]


@pytest.mark.parametrize(("kind", "is_overlapped"), [("attention", True), ("window", False), ("qwen35", False)])
def test_requests_are_admitted_during_the_pass_of_a_draft_that_they_share_a_prefix_with(
    tiny, monkeypatch, kind, is_overlapped
):
    first, others = words(1, 70), [words(1, 60) + words(seed, 9) for seed in (2, 3, 4)]
    with open_llm(tiny(kind), n_parallel=2, n_ctx=256, max_rollback=7) as llm:
        plain = llm.complete(first, **GREEDY | {"max_tokens": 100}, cache_salt="plain")
        in_pass = overlapping(draft_from(llm, plain.tokens))
        claims = spy(monkeypatch, llm.runtime.engine._stepper.scheduler.kv_cache, "claim", in_pass)
        streams = [llm.stream_complete(first, **GREEDY | {"max_tokens": 100})]
        streams += [llm.stream_complete(prompt, **GREEDY) for prompt in others]
        drafted, *results = (stream.result for stream in streams)
    assert (claims[0], any(claims[1:])) == (False, is_overlapped)
    assert drafted.timings.accepted
    assert_same_tokens(tiny(kind), first, drafted.tokens, plain.tokens)
    for prompt, result in zip(others, results, strict=True):
        assert_as_uncached(tiny(kind), prompt, result)


def test_an_error_while_sending_ends_a_request_whose_draft_is_in_the_pass(tiny, monkeypatch):
    prompt, options = words(1, 50), {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
    with open_llm(tiny(), stream_interval=0) as llm:
        plain = llm.complete(prompt, **options)
        in_pass = overlapping(draft_from(llm, plain.tokens))
        processor = llm.runtime.input_processor.completion(prompt, None, options)
        post = processor.handle.output_queue.post
        monkeypatch.setattr(processor.handle.output_queue, "post", lambda *a, **k: 1 / 0 if in_pass else post(*a, **k))
        llm.runtime.engine.submit(processor.handle)
        with pytest.raises(DecodeError, match="division"):
            _ = Stream(llm, processor).result
        llm.runtime.engine._stepper.speculation = None
        result = llm.complete(prompt + plain.tokens, **GREEDY)
    assert result.usage.cached_tokens > len(prompt)
    assert_as_uncached(tiny(), prompt + plain.tokens, result)


@pytest.mark.parametrize(("max_pairs", "is_split"), [(1000, True), (10**6, False)])
def test_a_long_prompt_gets_passes_of_its_own_where_that_saves_enough(tiny, max_pairs, is_split):
    prompts, steps = [words(1, 30), words(2, 400)], []
    with open_llm(tiny()) as llm, llm.runtime.engine.observed(steps.append):
        llm.runtime.engine._stepper.planner.split = PrefillSplit(max_pairs)
        result = llm.complete(prompts, **GREEDY)
    kinds = ["".join(sorted({"p" if work.tokens > 16 else "d" for work in step.work})) for step in steps]
    assert ("dp" in kinds) != is_split
    if is_split:
        assert kinds[1:7] == ["p", "d"] * 3
    for prompt, choice in zip(prompts, result.choices, strict=True):
        assert_as_uncached(tiny(), prompt, choice)


def test_a_pass_that_cannot_allocate_fails_only_its_own_requests(tiny, monkeypatch):
    with open_llm(tiny(), n_parallel=1) as llm:
        statuses, process = [-2], raw.llama_process
        monkeypatch.setattr(raw, "llama_process", lambda *given: statuses.pop() if statuses else process(*given))
        failed, queued = (llm.stream_complete(words(seed, 40), **GREEDY) for seed in (1, 2))
        with pytest.raises(DecodeError, match="ran out of memory"):
            _ = failed.result
        assert_as_uncached(tiny(), words(2, 40), queued.result)
