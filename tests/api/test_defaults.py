"""The `defaults` of an `LLM`: below a call's own options, and above those that the GGUF recommends."""

import pytest

from llamasrv import LLM
from llamasrv.api.input.defaults import with_defaults
from llamasrv.errors import RequestError
from tests.support.tiny_models import write_tiny_model

TEMPLATE = "{{ a }}{{ b }}|{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}"
USER = {"role": "user", "content": "hi"}
THINK, NO_THINK = ({"chat_template_kwargs": {"enable_thinking": value}} for value in (True, False))


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    recommended = {"general.sampling.temp": 0.0, "general.sampling.penalty_repeat": 0.01}
    path = write_tiny_model(tmp_path_factory.mktemp("defaults") / "model.gguf", metadata=recommended)
    defaults = {
        "repeat_penalty": 9,
        "max_tokens": 6,
        "system_prompt": "be</s>",
        "chat_template_kwargs": {"a": 1, "b": 2},
    }
    with LLM(path, n_ctx=128, n_threads=1, chat_template=TEMPLATE, defaults=defaults) as llm:
        yield llm


def prompt(llm, messages, **options):
    return llm.model.vocab.decode(llm.prompt_tokens(messages, **options))


@pytest.mark.parametrize("method", ["chat", "complete"])
def test_a_call_beats_the_defaults_which_beat_the_gguf(configured, method):
    def tokens(**options):
        return getattr(configured, method)("abc", ignore_eos=True, **options).tokens

    assert tokens() == tokens(max_tokens=None) == tokens(temperature=0, repeat_penalty=9, max_tokens=6)
    assert tokens() != tokens(repeat_penalty=0.01)
    assert (len(tokens()), len(tokens(max_tokens=9))) == (6, 9)


def test_the_system_prompt_is_for_conversations_without_one(configured):
    assert prompt(configured, "hi") == prompt(configured, [USER]) == "12|system:be</s>|user:hi|"
    for role in ("system", "developer"):
        assert prompt(configured, [{"role": role, "content": ""}, USER]) == "12|system:|user:hi|"


def test_errors_number_the_callers_messages(configured):
    with pytest.raises(RequestError, match=r"^messages\[1\]\.role") as caught:
        configured.chat([USER, {"role": "robot"}])
    assert caught.value.param == "messages[1].role"
    with pytest.raises(RequestError, match="at least one message"):
        configured.chat([])


def test_template_variables_merge_by_key(configured):
    assert prompt(configured, "hi", chat_template_kwargs={"b": 3}).startswith("13|")
    assert prompt(configured, "hi").startswith("12|")


@pytest.mark.parametrize(
    ("defaults", "given", "expected"),
    [
        (NO_THINK, {"reasoning_effort": "high"}, {"reasoning_effort": "high", "chat_template_kwargs": {}}),
        (THINK, {"reasoning_effort": "none"}, {"reasoning_effort": "none", "chat_template_kwargs": {}}),
        ({"reasoning_effort": "none"}, THINK, THINK),
        ({"reasoning_effort": "none"}, {"reasoning_budget": 9}, {"reasoning_budget": 9}),
        ({"reasoning_budget": 0}, {"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ({"reasoning_budget": 9}, {"reasoning_effort": "low"}, {"reasoning_budget": 9, "reasoning_effort": "low"}),
        ({"reasoning_effort": "none"}, {"top_k": 1}, {"reasoning_effort": "none", "top_k": 1}),
    ],
)
def test_no_default_overrules_what_a_call_says_of_reasoning(defaults, given, expected):
    assert with_defaults(given, defaults) == expected


@pytest.mark.parametrize(
    "defaults",
    [{"temperature": -1}, {"n": 2}, {"reasoning_effort": "lots"}],
)
def test_bad_defaults_are_refused_before_the_load(defaults):
    with pytest.raises(RequestError, match=f"defaults.{next(iter(defaults))}"):
        LLM("missing.gguf", defaults=defaults)


def test_defaults_that_the_template_refuses_fail_the_load(tiny):
    with pytest.raises(RequestError, match=r"default chat_template_kwargs does not suit .* cannot set messages"):
        LLM(tiny(), n_ctx=64, defaults={"chat_template_kwargs": {"messages": []}})


def test_a_default_effort_suits_a_model_that_does_not_think(tiny):
    with LLM(tiny(), n_ctx=64, n_threads=1, defaults={"reasoning_effort": "high", "reasoning_budget": 9}) as llm:
        assert llm.chat("hi", max_tokens=1).usage.completion_tokens == 1
