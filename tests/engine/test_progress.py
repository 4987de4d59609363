"""A prompt that takes long reports its progress, and why the cache did not have it."""

import itertools
import logging
import re

import pytest

from llamasrv.engine import core, step
from tests.support.tiny_runs import open_llm, words

# Its first message ends at token 20.
FIRST = [*words(1, 20), 2, *words(2, 879)]


@pytest.mark.parametrize(("length", "reported"), [(200, []), (1200, [384, 704, 1024])])
def test_only_a_long_prefill_is_reported_and_only_every_few_seconds(tiny, caplog, monkeypatch, length, reported):
    seconds, now = itertools.count(100), [0]

    def start_of_step():
        now[0] = next(seconds)
        return now[0]

    with open_llm(tiny()) as llm, caplog.at_level(logging.INFO, "llamasrv.engine"):
        monkeypatch.setattr(core, "perf_counter", start_of_step)
        monkeypatch.setattr(step, "perf_counter", lambda: now[0])
        monkeypatch.setattr(step.Stepper, "_record_cost", lambda *_: None)
        llm.complete(words(1, length), max_tokens=20, ignore_eos=True)
    found = [re.match(rf"Processing a prompt: (\d+) of {length} tokens", line) for line in caplog.messages]
    assert [int(match[1]) for match in found if match] == reported


@pytest.mark.parametrize("more", [{}, {"echo": True, "logprobs": 0, "n": 2}])
def test_progress_is_streamed_to_those_who_ask(tiny, more):
    with open_llm(tiny()) as llm:
        llm.complete(words(1, 100), max_tokens=1)
        call = {"max_tokens": 4, "temperature": 0, **more}
        stream = llm.stream_complete(words(1, 1500), return_progress=True, **call)
        reports = [event.progress for event in stream.events() if event.progress and event.choice == 0]
        silent = llm.stream_complete(words(1, 1500), **call)
        assert not any(event.progress for event in silent.events())
    assert [report.processed for report in reports] == sorted(report.processed for report in reports)
    assert reports[-1][:3] == (1500, 0 if more else 100, 1500)
    assert (stream.result.text, len(stream.result.logprobs)) == (silent.result.text, len(silent.result.logprobs))


@pytest.mark.parametrize(
    ("second", "line"),
    [
        ([*FIRST[:45], 7, 7, *FIRST[46:]], "at token 45, in message 2. So 856 of its 901 tokens were computed, in"),
        ([*FIRST[:45], *words(3, 855)], None),
        (FIRST + words(3, 900), None),
        ([*FIRST[:800], 7, *FIRST[801:]], None),
    ],
    ids=["a clock", "another text", "a longer one", "a change near the end"],
)
@pytest.mark.parametrize("n_ctx", [1024, 4096], ids=["in RAM", "in a slot"])
def test_a_near_miss_is_explained_without_its_text(tiny, caplog, second, line, n_ctx):
    with open_llm(tiny(), n_ctx=max(n_ctx, len(second) + 20)) as llm, caplog.at_level("INFO", "llamasrv.engine"):
        llm.complete(FIRST, max_tokens=20, ignore_eos=True)
        llm.complete(words(9, 900), max_tokens=1)
        llm.complete(second, max_tokens=1, cache_salt="another scope")
        assert not caplog.messages
        cached = llm.complete(second, max_tokens=1).usage.cached_tokens
    # The RAM cache restores no prefix as short as this one.
    expected = line and (line if cached else line.replace("856", "901"))
    assert [expected in message for message in caplog.messages] == [True] * bool(line)
