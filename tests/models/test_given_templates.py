"""The `chat_template` option: which files are read, and which templates are refused."""

import json

import pytest

from llamasrv import LLM
from llamasrv.api.input.templates import read_template
from llamasrv.errors import RequestError
from tests.support import tiny_models
from tests.support.tiny_models import TEMPLATE

DROPPING = ["User: {prompt}\nBot:", "{{ prompt }}", "{% for m in messages %}{{ m.role }}: {{ m.text }}{% endfor %}"]


@pytest.mark.parametrize(
    "value", [TEMPLATE, [{"name": "tool_use", "template": "x"}, {"name": "default", "template": TEMPLATE}]]
)
def test_the_template_in_a_json_file_is_read(tmp_path, value):
    (path := tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": value}), "utf-8-sig")
    assert read_template(str(path)) == TEMPLATE


@pytest.mark.parametrize("settings", [{}, {"chat_template": 1}, {"chat_template": [1, {"name": "a", "template": "b"}]}])
def test_json_without_a_template_is_refused(settings):
    with pytest.raises(RequestError, match="no default template"):
        read_template(json.dumps(settings))


@pytest.mark.parametrize("text", [*DROPPING, "", "chatml", json.dumps({"chat_template": "{prompt}"})])
def test_a_given_template_that_drops_the_message_is_refused_at_load(tiny, tmp_path, text):
    (path := tmp_path / "template.txt").write_text(text)
    with pytest.raises(RequestError, match="leaves the user's message out") as caught:
        LLM(tiny(), chat_template=str(path))
    assert caught.value.param == "chat_template"


@pytest.mark.parametrize("text", ["{{ messages[-1].content | upper }}", "{{ messages[1].content }}"])
def test_a_template_may_change_the_message_or_need_several(text):
    assert read_template(text) == text


def test_a_models_own_template_that_drops_the_message_disables_chat_only(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_models, "TEMPLATE", DROPPING[0])
    with LLM(tiny_models.write_tiny_model(tmp_path / "m.gguf"), n_threads=1) as llm:
        with pytest.raises(RequestError, match="leaves the user's message out"):
            llm.chat("x")
        assert llm.complete("x", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2


@pytest.mark.parametrize("ending", [",}", "", "} // The default."])
def test_broken_json_is_not_taken_for_jinja(ending):
    with pytest.raises(RequestError, match="not valid JSON"):
        read_template(json.dumps({"chat_template": TEMPLATE})[:-1] + ending)
