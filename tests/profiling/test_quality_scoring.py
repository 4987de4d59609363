"""The generated tasks, their scorers and the statistics of `profile quality`."""

import json
import math
from collections import Counter
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import validate

from llamasrv.profiling.accuracy import proportions
from llamasrv.profiling.accuracy.divergence import divergence
from llamasrv.profiling.accuracy.scoring import Answer, is_right
from llamasrv.profiling.accuracy.tasks import GENERATORS, MAX_TASKS, TOOLS, generate_rounds
from llamasrv.profiling.accuracy.verdicts import judge
from llamasrv.profiling.client import MeasurementError

KINDS = list(GENERATORS)


def tasks(kinds=KINDS, n_tasks=16, seed=0):
    return [task for of_round in generate_rounds(kinds, n_tasks, seed) for task in of_round]


def answering(task, value, **layout):
    """The answer of a server that took `value` for the right one."""
    if "tools" in task.body:
        return Answer(calls=[{"name": value["name"], "arguments": json.dumps(value["arguments"], **layout)}])
    return Answer(json.dumps(value, **layout) if "response_format" in task.body else value)


def corruptions(value):
    """Each value that differs from this one in one place."""
    if isinstance(value, dict):
        yield from ({**value, key: wrong} for key in value for wrong in corruptions(value[key]))
    elif isinstance(value, list):
        yield from (value[::-1], value[:1], value * 2)
    elif isinstance(value, int):
        yield from (value + 1, str(value), True)
    else:
        yield from (value[:-1], value + "x", "x" + value, "")


@pytest.mark.parametrize("seed", range(5))
def test_the_right_value_passes_in_any_layout_and_no_other_does(seed):
    layouts = {}, {"indent": 2, "sort_keys": True}, {"separators": ",:", "ensure_ascii": False}
    for task in tasks(seed=seed):
        assert all(is_right(task, answering(task, task.expected, **layout)) for layout in layouts)
        assert not any(is_right(task, answering(task, wrong)) for wrong in corruptions(task.expected))
        assert not is_right(task, Answer(error="status 500"))


def test_each_right_answer_fits_its_schema_and_each_extracted_value_is_in_its_prompt():
    parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    for task in tasks():
        if task.kind == "tools":
            validate(task.expected["arguments"], parameters[task.expected["name"]])
        elif "response_format" in task.body:
            validate(task.expected, task.body["response_format"]["json_schema"]["schema"])
        if task.kind == "extraction":
            values = np.hstack(list(task.expected.values()))
            assert all(value in task.body["messages"][-1]["content"] for value in values)


def test_punctuation_inside_a_string_and_json_that_is_cut_short_are_wrong():
    task = tasks(["extraction"])[0]
    assert list(task.expected) == ["name", "city"]
    assert not is_right(task, answering(task, {**task.expected, "name": f": {task.expected['name']}"}))
    assert not is_right(task, answering(task, {**task.expected, "more": 1}))
    assert not is_right(task, Answer(json.dumps(task.expected)[:-1]))


def test_free_text_may_have_a_preamble_but_only_one_label():
    label, copy = tasks(["classification"])[0], tasks(["copying"])[0]
    assert is_right(label, Answer(f"It is **{label.expected.upper()}**."))
    assert not is_right(label, Answer(" or ".join(label.labels)))
    assert is_right(copy, Answer(f'Here it is: "{copy.expected}"'))
    assert not is_right(copy, Answer(copy.expected.lower()))


def test_a_call_must_be_parsed_and_made_once():
    task = tasks(["tools"])[0]
    assert not is_right(task, Answer(calls=answering(task, task.expected).calls * 2))
    assert not is_right(task, Answer(calls=[{"name": task.expected["name"], "arguments": '{"city'}]))
    written = Answer(f"{{ <tool_call>\n{json.dumps(task.expected)}\n</tool_call>")
    assert (is_right(task, written), is_right(task, written, calls_in_text=True)) == (False, True)


def test_tasks_follow_the_seed_and_a_short_run_is_the_start_of_a_long_one():
    assert tasks(seed=1) == tasks(seed=1) != tasks(seed=2)
    assert tasks(n_tasks=32)[: 16 * len(KINDS)] == tasks(n_tasks=16)
    assert tasks(["tools"]) == [task for task in tasks() if task.kind == "tools"]
    assert Counter(task.kind for task in tasks(n_tasks=7)) == dict.fromkeys(KINDS, 7)


def test_every_round_is_balanced_and_no_task_repeats_up_to_the_limit():
    rounds = generate_rounds(KINDS, MAX_TASKS, 0)
    for of_round in rounds:
        assert sorted((task.kind, task.wording) for task in of_round) == sorted(product(KINDS, range(4)))
        assert len({task.expected["name"] for task in of_round if task.kind == "tools"}) == len(TOOLS)
    assert len({json.dumps(task.body) for of_round in rounds for task in of_round}) == len(KINDS) * MAX_TASKS


def test_known_values_of_the_statistics():
    assert proportions.p_value(0, 0) == 1
    assert proportions.p_value(1, 9) == 11 / 1024
    assert [proportions.is_worse(0, losses, 4) for losses in (6, 7)] == [False, True]
    assert [proportions.is_worse(0, losses, 1) for losses in (4, 5)] == [False, True]
    assert proportions.difference_interval(0, 0, 98) == pytest.approx((-0.02772, 0.02772), abs=1e-5)


@given(st.integers(0, 250), st.integers(0, 250), st.integers(1, 250))
def test_the_interval_holds_the_difference_and_swaps_with_the_sides(wins, losses, ties):
    n_tasks = wins + losses + ties
    low, high = proportions.difference_interval(wins, losses, n_tasks)
    assert -1 <= low <= (wins - losses) / n_tasks <= high <= 1
    assert proportions.difference_interval(losses, wins, n_tasks) == pytest.approx((-high, -low))
    assert proportions.p_value(wins, losses + 1) <= proportions.p_value(wins, losses)


@pytest.mark.parametrize("n_tasks", [16, 64])
@pytest.mark.parametrize(("win", "loss"), [(0.01, 0.01), (0.1, 0.1), (0.4, 0.4), (0, 0.15), (0.05, 0.3), (0.02, 0.8)])
def test_coverage_and_false_alarms_over_every_outcome(n_tasks, win, loss):
    covered = alarms = 0
    for wins in range(n_tasks + 1):
        for losses in range(n_tasks + 1 - wins):
            ways = math.comb(n_tasks, wins) * math.comb(n_tasks - wins, losses)
            chance = ways * win**wins * loss**losses * (1 - win - loss) ** (n_tasks - wins - losses)
            low, high = proportions.difference_interval(wins, losses, n_tasks)
            covered += chance * (low <= win - loss <= high)
            alarms += chance * proportions.is_worse(wins, losses, 4)
    assert covered > 0.92
    if win == loss:
        assert alarms <= 0.05 / 4
    elif n_tasks == 64:
        assert alarms > 0.85


def test_only_the_kind_that_is_worse_fails_and_its_losses_are_the_examples():
    chosen = tasks()
    theirs = [answering(task, task.expected) if task.wording else Answer("?") for task in chosen]
    ours = [Answer("{}") if task.kind == "extraction" else answering(task, task.expected) for task in chosen]
    result = judge(chosen, ours, theirs, "llama-server")
    counts = [[row[key] for key in ("right", "reference_right", "wins", "losses", "verdict")] for row in result["rows"]]
    assert counts == [[0, 12, 0, 12, "worse"], *[[16, 12, 4, 0, "pass"]] * 4]
    assert (result["verdict"], result["notes"]) == ("worse", [])
    assert [example["reference_is_right"] for example in result["examples"]] == [True] * 4
    assert judge(chosen, theirs, theirs, "llama-server")["verdict"] == "pass"


def test_calls_that_llama_server_leaves_in_its_text_still_set_the_bar():
    chosen = tasks(["tools"])
    written = [Answer(json.dumps(task.expected)) for task in chosen]
    result = judge(chosen, written, written, "llama-server")
    assert (result["verdict"], result["rows"][0]["losses"]) == ("worse", 16)
    assert "returned no tool calls" in result["notes"][0]
    assert "too few right answers" in judge(chosen, written, written, "plain")["notes"][0]


def test_failed_requests_are_wrong_and_are_reported():
    chosen = tasks(["copying"])
    right = [answering(task, task.expected) for task in chosen]
    result = judge(chosen, [Answer(error="status 500")] * 16, right, "plain")
    assert result["verdict"] == "worse"
    assert result["notes"] == ["16 of llamasrv's requests failed, and count as wrong. The first: status 500"]


@pytest.mark.parametrize("seed", range(5))
def test_divergence_is_the_textbook_sum(seed):
    first, second = np.random.default_rng(seed).dirichlet(np.ones(5), (2, 30))
    expected = (first * np.log(first / second)).sum(axis=1)
    agreement = np.mean(first.argmax(axis=1) == second.argmax(axis=1))
    # The last column is a token that the model rules out.
    first, second = (np.pad(np.log(rows), [(0, 0), (0, 1)], constant_values=-np.inf) for rows in (first, second))
    assert divergence(first, second) == pytest.approx((expected.mean(), expected.max(), agreement))
    assert divergence(first, first) == (0, 0, 1)
    with pytest.raises(MeasurementError, match="not finite"):
        divergence(first, second * np.nan)
