"""An agent's history stays cached on models that cannot roll back: where checkpoints go, and which are kept."""

import logging
import math
import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv.engine.kv.checkpoints import MAX_CHECKPOINTS_PER_SLOT
from tests.engine.drafting import draft_from
from tests.support.simulation import CONTROL, Simulation, text
from tests.support.tiny_runs import GREEDY, assert_as_uncached, open_llm, words

STATE_BYTES = 1000


def simulation(n_checkpoints=100, **options):
    options = {"n_ctx": 100_000, "n_batch": 512, "cache_bytes": 2 * n_checkpoints * STATE_BYTES, **options}
    return Simulation(rolls_back=False, checkpoint_bytes=STATE_BYTES, **options)


def message(seed, count):
    return [*(token % CONTROL for token in text(seed, count - 1)), CONTROL]


def run(sim, prompt, **options):
    """Return the cached tokens of a prompt, after which the model says four tokens."""
    sequence = sim.add(prompt, **options)
    sim.finish()
    return sequence.cached


def test_a_new_conversation_reuses_the_system_prompt_of_a_long_one():
    sim, system = simulation(n_checkpoints=4), message(0, 700)
    history = list(system)
    for seed in range(1, 30):
        history += message(seed, 100)
        run(sim, history)
    assert run(sim, system + message(99, 100)) == 699


def test_a_long_history_is_cut_a_few_times_and_can_be_edited_anywhere():
    messages = [message(seed, 150) for seed in range(40)]
    history = [token for one in messages for token in one]
    for edited in (1, 20, 30, 36, 39):
        sim, parts_at = simulation(), 150 * edited
        run(sim, history)
        # The gaps between checkpoints double with their distance from the end.
        assert len(sim.batches) - 3 <= math.ceil(len(history) / 512) + math.ceil(math.log2(len(messages)))
        recomputed = parts_at - run(sim, history[:parts_at] + message(99, 150))
        assert recomputed <= len(history) - parts_at


def test_a_text_without_boundaries_gets_checkpoints_without_further_passes():
    sim, document = simulation(), message(0, 6000)[:-1]
    run(sim, document)
    assert len(sim.batches) - 3 == math.ceil(len(document) / 512) + 1
    assert run(sim, document[:-100] + message(1, 100)) == 5632


def test_a_short_message_after_a_long_reply_gets_a_checkpoint_too():
    sim = simulation()
    first = sim.add(message(0, 100), max_tokens=300)
    sim.finish()
    second = [*first.tokens, *message(1, 5)]
    assert [run(sim, second), run(sim, second)] == [399, 399]


@pytest.mark.parametrize("n_seq", [1, 4, 64])
def test_more_slots_leave_a_conversation_as_many_checkpoints(n_seq):
    sim, history = simulation(n_checkpoints=1, n_seq=n_seq), []
    for seed in range(4):
        before, history = len(history), history + message(seed, 200)
        assert run(sim, history) == max(0, before - 8)


def test_conversations_share_the_budget():
    sim, histories = simulation(n_checkpoints=7, n_seq=32), [[], [], []]
    for turn in range(8):
        for number, history in enumerate(histories):
            before = len(history)
            history += message(10 * turn + number, 200)
            assert run(sim, history) == max(0, before - 8)


def test_a_budget_too_small_for_one_checkpoint_is_reported_once(caplog):
    sim = simulation(cache_bytes=STATE_BYTES)
    with caplog.at_level(logging.WARNING, "llamasrv.engine"):
        assert [run(sim, message(0, 300)) for _ in range(3)] == [0, 0, 0]
    assert ["Raise cache_ram to 1 or more" in line for line in caplog.messages] == [True]


def test_abandoned_replies_do_not_send_the_whole_history_to_the_host_cache():
    sim, history = simulation(), message(0, 2000)
    for seed in range(1, 10):
        history += message(seed, 100)
        run(sim, history, max_tokens=60)
    assert sim.kv_cache.host_cache.size == 0


@settings(max_examples=25)
@given(
    n_checkpoints=st.sampled_from([1, 2, 5, 100]),
    n_seq=st.sampled_from([1, 3, 16]),
    is_seeded=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_any_session_keeps_to_the_budget_and_reuses_its_last_prompt(n_checkpoints, n_seq, is_seeded, seed):
    sim, draw, messages = simulation(n_checkpoints, n_seq=n_seq, n_batch=256), random.Random(seed), []
    for _ in range(12):
        before = sum(map(len, messages))
        if is_edit := messages and draw.random() < 0.25:
            del messages[draw.randrange(len(messages)) :]
        messages += [message(draw.random(), draw.choice([3, 20, 150, 300])) for _ in range(draw.randint(1, 2))]
        cached = run(sim, [token for one in messages for token in one], is_seeded=is_seeded)
        if not (is_edit or is_seeded):
            assert cached >= before - 64
        assert all(len(slot.checkpoints) <= MAX_CHECKPOINTS_PER_SLOT for slot in sim.kv_cache.slots)


def agent_prompts(n_turns, n_calls):
    """Yield each prompt and whether it opens a turn. As with Qwen, only the last turn keeps its reasoning."""

    def framed(seed, count, reasoning=()):
        return [1, 5, *reasoning, *words(seed, count), 2]

    history = framed("system", 200)
    for turn in range(n_turns):
        history += framed(f"user {turn}", 20)
        with_reasoning = list(history)
        for call in range(n_calls):
            yield [*with_reasoning, 1, 5], call == 0
            result = framed(f"result {turn} {call}", 8)
            with_reasoning += framed(f"call {turn} {call}", 6, reasoning=words(call, 9)) + result
            history += framed(f"call {turn} {call}", 6) + result


def assert_history_stays_cached(path, n_turns, n_calls):
    with open_llm(path, n_ctx=8192, n_batch=512) as llm:
        previous = opening = 0
        for prompt, opens_turn in agent_prompts(n_turns, n_calls):
            cached = llm.complete(prompt, max_tokens=2, temperature=0, ignore_eos=True).usage.cached_tokens
            reusable = opening if opens_turn else previous
            assert reusable - 32 <= cached <= reusable + 1
            previous, opening = len(prompt), len(prompt) if opens_turn else opening
        return prompt, llm.complete(prompt, **GREEDY)


def test_a_hybrid_model_goes_back_over_ten_calls(tiny):
    assert_as_uncached(tiny("qwen35"), *assert_history_stays_cached(tiny("qwen35"), n_turns=3, n_calls=10))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["attention", "window", "recurrent", "lfm2", "qwen35"])
def test_ten_turns_of_ten_calls_stay_cached(tiny, kind):
    assert_as_uncached(tiny(kind), *assert_history_stays_cached(tiny(kind), n_turns=10, n_calls=10))


@pytest.mark.parametrize("kind", ["window", "recurrent", "qwen35"])
def test_every_way_to_a_checkpoint_gives_the_logits_of_an_uncached_run(tiny, kind):
    first = [*words(1, 150), 2, *words(2, 150), 2, *words(3, 150)]
    with open_llm(tiny(kind)) as llm:
        continued = [*first, *llm.complete(first, **GREEDY).tokens, 2, 7]
        prompts = [continued, [*continued[:-1], 8], first[:310] + words(4, 9), first[:160] + words(5, 9)]
        results = [llm.complete(prompt, **GREEDY) for prompt in prompts]
    for prompt, result, at_least in zip(prompts, results, [475, 475, 301, 150], strict=True):
        assert result.usage.cached_tokens >= at_least
        assert_as_uncached(tiny(kind), prompt, result)


@pytest.mark.parametrize("n_checkpoints", [1, 2, 3])
def test_a_draft_evicts_no_checkpoint_of_the_prompt(tiny, n_checkpoints):
    prompt = [*words(1, 150), 2, *words(2, 150)]
    with open_llm(tiny("qwen35")) as llm:
        plain, budget = llm.complete(prompt, **GREEDY), llm.runtime.engine._stepper.scheduler.kv_cache.checkpoints
        budget.capacity = budget.size // 2 * n_checkpoints
        drafted = draft_from(llm, plain.tokens).complete(prompt, cache_salt="other", **GREEDY)
        assert (drafted.tokens, drafted.timings.drafted > 0) == (plain.tokens, n_checkpoints > 1)
        assert budget.size <= budget.capacity
        assert llm.complete(prompt, cache_salt="other", max_tokens=1).usage.cached_tokens == len(prompt) - 8


@pytest.mark.slow
@pytest.mark.parametrize("has_control_tokens", [True, False])
def test_a_hybrid_model_with_its_own_template(tiny, upstream, has_control_tokens):
    template = (upstream / "models/templates/Qwen3.5-4B.jinja").read_text()
    if has_control_tokens:
        template = template.replace("<|im_start|>", "<s>").replace("<|im_end|>", "</s>")
    messages, openings = [{"role": "system", "content": "be brief " * 50}], []
    with open_llm(tiny("qwen35"), n_ctx=16384, n_batch=512, chat_template=template) as llm:
        for turn in range(4):
            messages.append({"role": "user", "content": f"task {turn}"})
            for number in range(10):
                usage = llm.chat(messages, max_tokens=2, temperature=0).usage
                openings += [] if number else [usage]
                call = {"id": "1", "type": "function", "function": {"name": "ls", "arguments": f'{{"n": {number}}}'}}
                messages.append({"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]})
                messages.append({"role": "tool", "tool_call_id": "1", "content": f"file {number}"})
            messages.append({"role": "assistant", "content": "done"})
    print([(u.prompt_tokens, u.cached_tokens) for u in openings])
    for earlier, later in pairwise(openings):
        assert earlier.prompt_tokens - 48 <= later.cached_tokens < earlier.prompt_tokens
