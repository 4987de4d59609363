"""An error or a delay in one request's own work, in any phase of a step, leaves the stream beside it whole."""

import pytest

from llamasrv import LLM, Regex
from llamasrv.api.streams import Stream
from llamasrv.engine import model_runner
from llamasrv.engine.spec import controller
from llamasrv.errors import DecodeError
from tests.engine.drafting import Oracle, draft_from, make_drafts_free
from tests.support.tiny_runs import open_llm, words

HEALTHY = {"max_tokens": 60, "temperature": 0, "ignore_eos": True}
FAULTY = {"max_tokens": 40, "temperature": 0, "output": Regex("[a-z]{50}"), "stop": "!"}


@pytest.fixture(params=["attention", "lfm2", "attention, overlapped"])
def llm(request, tiny):
    kind, _, overlapped = request.param.partition(", ")
    with open_llm(tiny(kind), stream_interval=0) as llm:
        llm.runtime.engine._stepper.runner.is_asynchronous |= bool(overlapped)
        llm.expected = llm.complete(words(1, 10), **HEALTHY).tokens
        yield draft_from(llm, llm.expected)


def beside_a_healthy_stream(llm, sabotage):
    """Run both, after `sabotage` has seen the faulty one's sequence. Return its stream and the steps."""
    healthy = llm.runtime.input_processor.completion(words(1, 10), None, HEALTHY)
    options = dict(FAULTY)
    faulty = llm.runtime.input_processor.completion(words(2, 10), options.pop("output"), options)
    sabotage(faulty.handle.sequences[0])
    streams, steps = (Stream(llm, healthy), Stream(llm, faulty)), []
    with llm.runtime.engine.observed(steps.append):
        llm.runtime.engine.submit(healthy.handle, faulty.handle)
        assert streams[0].result.tokens == llm.expected
    return streams[1], steps


def after_admission(sequence, function, fault):
    """Return `function`, with `fault` before each of its calls for the running `sequence`."""

    def patched(*arguments, **keywords):
        others = [given for given in arguments if type(given) is type(sequence) and given is not sequence]
        if sequence.slot and not others:
            fault()
        return function(*arguments, **keywords)

    return patched


def fail():
    raise KeyError("broken")


PLACES = {
    "admit": lambda sequence: (sequence, "report_usage"),
    "draft, proposer": lambda _: (Oracle, "propose"),
    "draft, grammar": lambda sequence: (sequence.constraint, "allowed"),
    "sample, sampler": lambda sequence: (sequence, "_sample"),
    "sample, grammar": lambda sequence: (sequence.constraint, "accept"),
    "sample, forced tokens": lambda sequence: (sequence.constraint, "forced"),
    "text": lambda sequence: (sequence._deltas.detokenizer, "feed"),
    "post": lambda sequence: (sequence.output_queue, "post"),
}


@pytest.mark.parametrize("place", PLACES)
def test_an_error_ends_its_own_request(llm, monkeypatch, place):
    def sabotage(sequence):
        owner, name = PLACES[place](sequence)
        function = getattr(owner, name)
        broken = after_admission(sequence, function, fail)
        if place == "draft, grammar":  # The first token is sampled before anything is drafted.
            monkeypatch.setattr(owner, name, lambda draft: (broken if len(draft) > 1 else function)(draft))
        else:
            monkeypatch.setattr(owner, name, broken)

    faulty, _ = beside_a_healthy_stream(llm, sabotage)
    with pytest.raises(DecodeError, match="broken"):
        _ = faulty.result
    assert llm.runtime.engine.stats().busy_slots == 0


@pytest.mark.parametrize("method", ["draft", "observe", "keep_up"])
def test_an_error_in_a_drafter_ends_no_request(tiny, monkeypatch, caplog, method):
    options = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    with LLM(tiny(), n_threads=1, draft=str(tiny())) as llm:
        expected = make_drafts_free(llm).complete("abc", **options)
        [proposer] = llm.runtime.engine._stepper.speculation.models
        monkeypatch.setattr(proposer, method, lambda *_: fail())
        result = llm.complete("abc", **options)
    assert result.tokens == expected.tokens
    assert expected.timings.accepted > result.timings.accepted
    assert caplog.text.count("goes on without") == 1


def test_an_error_in_forgetting_a_sequence_ends_nothing(llm, monkeypatch):
    monkeypatch.setattr(Oracle, "forget", lambda *_: fail())
    faulty, _ = beside_a_healthy_stream(llm, lambda _: None)
    assert len(faulty.result.tokens) == FAULTY["max_tokens"]


@pytest.fixture
def slowed(monkeypatch):
    """A function that makes a method of a sequence's grammar seem to take some CPU time."""
    clock = [0.0]
    for module in (model_runner, controller):
        monkeypatch.setattr(module, "thread_time", lambda: clock[0])
    monkeypatch.setattr("llamasrv.engine.sched.throttle.PAUSE_FACTOR", 1000)

    def slowed(sequence, name, seconds):
        def spend():
            clock[0] += seconds

        setattr(sequence.constraint, name, after_admission(sequence, getattr(sequence.constraint, name), spend))

    return slowed


def test_a_slow_request_sits_out_until_it_is_alone(llm, slowed):
    faulty, steps = beside_a_healthy_stream(llm, lambda sequence: slowed(sequence, "accept", 0.2))
    assert sum(len(step.work) == 2 for step in steps) == 1
    assert (len(faulty.result.tokens), faulty.result.timings.drafted) == (FAULTY["max_tokens"], 0)


@pytest.mark.parametrize("name", ["accept", "allowed"])
def test_a_very_slow_request_is_ended(llm, slowed, monkeypatch, name):
    monkeypatch.setattr("llamasrv.engine.sched.throttle.PAUSE_FACTOR", 0)
    faulty, steps = beside_a_healthy_stream(llm, lambda sequence: slowed(sequence, name, 1.5))
    assert sum(len(step.work) == 2 for step in steps) == 2
    with pytest.raises(DecodeError, match="may take 1 s"):
        _ = faulty.result


@pytest.mark.parametrize(("seconds", "most"), [(0, 3), (0.2, 2)])
def test_slow_choices_take_turns_beside_another_request(tiny, slowed, monkeypatch, seconds, most):
    monkeypatch.setattr("llamasrv.engine.sched.throttle.PAUSE_FACTOR", 0)
    with open_llm(tiny()) as llm:
        healthy = llm.runtime.input_processor.completion(words(1, 10), None, HEALTHY)
        slow = llm.runtime.input_processor.completion(words(2, 10), FAULTY["output"], {"n": 3, "max_tokens": 5})
        for sequence in slow.handle.sequences:
            slowed(sequence, "accept", seconds)
        steps = []
        with llm.runtime.engine.observed(steps.append):
            llm.runtime.engine.submit(healthy.handle, slow.handle)
            assert Stream(llm, slow).result.usage.completion_tokens == 15
            assert len(Stream(llm, healthy).result.tokens) == HEALTHY["max_tokens"]
    widths = [len(step.work) - 1 for step in steps]
    assert (max(widths), max(widths[1:]) == 1) == (most, bool(seconds))
