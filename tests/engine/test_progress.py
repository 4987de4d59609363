"""A prompt that takes long reports its progress in the log."""

import itertools
import logging
import re

import pytest

from llamasrv.engine import core, step
from tests.support.tiny_runs import open_llm, words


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
