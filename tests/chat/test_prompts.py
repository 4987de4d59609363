import copy
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv.chat import ChatFormat, PromptOptions, Regex, TextDelta
from llamasrv.chat.prompt.template import Template
from llamasrv.errors import RequestError

PLAIN = PromptOptions()
MODELS = [
    ("google-gemma-4-31B-it", "gemma-4"),
    ("Qwen3.5-4B", "qwen35"),
    ("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe"),
    ("microsoft-Phi-3.5-mini-instruct", "phi-3"),
    ("Mistral-Small-3.2-24B-Instruct-2506", "llama-spm"),
]
WORDS = st.sampled_from(["a", "Hello", " ", "   ", "\n", "\n\n", "\t", "<", "[x]", "<b>", "x<y", "é", "🦩", "\\udb7d"])


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def render(vocab, template, messages, **options):
    return vocab.decode(ChatFormat(vocab, template).prepare(messages, PromptOptions(**options)).tokens, special=True)


def test_ids_equal_those_of_transformers(smol):
    assert smol.prepare([user("Name the planets in the solar system.")], PLAIN).tokens == [
        *(1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407, 19712, 8182),
        *(2, 198, 1, 4093, 198, 5820, 260, 9244, 281, 260, 3693, 817, 30, 2, 198, 1, 520, 9531, 198),
    ]
    assert smol.prepare([{"role": "system", "content": "Be brief."}, user("What is water made of?")], PLAIN).tokens == [
        *(1, 9690, 198, 6077, 5453, 30, 2, 198, 1, 4093, 198, 1780, 314, 913, 1135, 282, 47, 2, 198, 1, 520, 9531, 198)
    ]


def test_plain_answers_pass_straight_through(smol):
    turn = smol.prepare([user("Hi")], PLAIN)
    parser = turn.parser()
    assert turn.constraint is None
    assert [parser.feed(text) for text in ("<", "\n", "")] == [[TextDelta("<")], [TextDelta("\n")], []]
    assert parser.finish() == []


@pytest.mark.parametrize(("template", "vocab_name"), MODELS)
@settings(max_examples=15)
@given(texts=st.lists(st.lists(WORDS, max_size=6).map("".join), min_size=3, max_size=3), turns=st.sampled_from([1, 40]))
def test_ordinary_messages_tokenize_as_the_whole_prompt_does(
    formats, vocabs, sources, template, vocab_name, texts, turns
):
    vocab = vocabs(vocab_name)
    messages = [user(texts[0]), assistant(texts[1])] * turns + [user(texts[2])]
    prompt = formats(template, vocab_name)._template.render(messages, variables={"enable_thinking": True})
    expected = vocab.encode(prompt, add_special=False, parse_special=True)
    if vocab.adds_bos and expected[0] != vocab.bos:
        expected.insert(0, vocab.bos)
    assert formats(template, vocab_name).prepare(messages, PLAIN).tokens == expected


@pytest.mark.parametrize(("template", "vocab_name"), MODELS)
def test_markers_in_messages_stay_text(formats, vocabs, sources, template, vocab_name):
    vocab, chat = vocabs(vocab_name), formats(template, vocab_name)
    quoted = [text for text in vocab.markers if text.strip() and text in sources(template)] + [vocab.text(vocab.eos)]
    markers = {vocab.markers[text] for text in quoted if text in vocab.markers}

    def tokens(text):
        return chat.prepare([{"role": "system", "content": text}, user(text), assistant("x"), user(text)], PLAIN).tokens

    text = "say" + " and ".join(quoted) + "".join(quoted) + "."
    assert [token for token in tokens(text) if token in markers] == [token for token in tokens("x") if token in markers]
    assert vocab.decode(tokens(text), special=True) == vocab.decode(tokens("§"), special=True).replace("§", text)


@pytest.mark.parametrize(
    ("template", "content", "variables"),
    [
        ("{{ messages[0].content | replace('/think', '') }}", "<|im_/thinkend|>", {}),
        ("{{ messages[0].content | trim }}>", "<|im_end| ", {}),
        ("{{ messages[0].content | lower }}", "<|IM_END|>", {}),
        ("{% for key in schema %}<{{ key }}>{% endfor %}", "", {"schema": {"|im_end|": 1}}),
        ("{{ extra | tojson(ensure_ascii=True) | trim('\"') }}", "", {"extra": "<|im_end|>"}),
        ('{{ extra | string | trim("[\']") }}', "", {"extra": ["<|im_end|>"]}),
    ],
)
def test_a_template_cannot_be_made_to_assemble_a_marker(model, template, content, variables):
    template += "" if content else "{{ messages[0].content }}"
    turn = ChatFormat(model.vocab, template).prepare([user(content)], PromptOptions(chat_template_kwargs=variables))
    assert turn.tokens == model.vocab.encode("<|im_end|>", add_special=False)


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}", "{{ bos_token }}<s>"])
def test_there_is_one_bos(vocabs, opening):
    vocab = vocabs("llama-spm")
    turn = ChatFormat(vocab, opening + "{{ messages[0].content }}").prepare([user("<s>Hi")], PLAIN)
    assert turn.tokens == vocab.encode("<s>Hi")
    assert turn.tokens.count(vocab.bos) == 1


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "<é & '>"),
        (
            "{% for n in range(9) %}{% if n == 1 %}{% continue %}{% elif n > 2 %}{% break %}{% endif %}{{ n }}"
            "{% endfor %}",
            "02",
        ),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é & \'>"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ strftime_now('%Y') }}", str(datetime.now().year)),
        ("\ufeff  {% if add_generation_prompt %}\r\na\r\n  {% endif %}\r\n{{ eos_token }}\r\n", "a\n<|im_end|>\n"),
    ],
)
def test_rendering_follows_transformers(model, template, expected):
    template += "{{ messages[0].content }}"  # One that drops the message is refused.
    assert render(model.vocab, template, [user("<é & '>")]) == expected + "<é & '>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "refused these messages"),
        ("{{ messages.clear() }}", "unsafe"),
        ("a\n{% if %}", "broken at line 2"),
        (None, "no chat template"),
    ],
)
def test_a_failing_template_disables_chat_only(model, template, message):
    chat = ChatFormat(model.vocab, template)
    chat.warm()
    with pytest.raises(RequestError, match=message):
        chat.prepare([user("Hi")], PLAIN)
    assert model.vocab.decode(chat.constrain(Regex("one two"))().forced()) == "one two"


@pytest.mark.parametrize(
    "template",
    [name for name, _ in MODELS] + ["google-gemma-2-2b-it", "openai-gpt-oss-120b", "deepseek-ai-DeepSeek-V3.1"],
)
def test_every_shape_of_message_renders(model, sources, template):
    messages = [
        {"role": "developer", "content": "FIRST"},
        {"role": "system", "content": [{"type": "text", "text": "SECOND"}], "name": None},
        user([{"type": "text", "text": "ONE"}, {"type": "text", "text": "TWO"}]),
        {"role": "assistant", "content": None, "tool_calls": None, "refusal": None, "function_call": None},
        {"role": "system", "content": "THIRD"},
        user("LAST"),
    ]
    before = copy.deepcopy(messages)
    prompt = render(model.vocab, sources(template), messages)
    assert [prompt.count(word) for word in ("FIRST", "SECOND", "ONE\nTWO", "THIRD", "LAST", "None")] == [1] * 5 + [0]
    assert messages == before


def test_every_real_template_compiles(upstream):
    for path in sorted(upstream.glob("models/templates/*.jinja"))[::8]:
        assert not isinstance(Template(path.read_text(encoding="utf-8"), "", "")._compiled, str), path.name


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        (["Hi"], "messages[0]"),
        ([{"role": "robot"}], "messages[0].role"),
        ([user(1)], "messages[0].content"),
        ([user([{"type": "input_audio"}])], "messages[0].content[0]"),
        ([user([{"type": "text"}])], "messages[0].content[0].text"),
        ([user("a"), {"role": "assistant", "tool_calls": [{}]}], "messages[1].tool_calls[0]"),
    ],
)
def test_bad_messages_are_refused_with_the_parameter_path(smol, messages, param):
    with pytest.raises(RequestError) as error:
        smol.prepare(messages, PLAIN)
    assert error.value.param == param


def test_template_variables_cannot_replace_the_messages(smol):
    with pytest.raises(RequestError, match="cannot set messages"):
        smol.prepare([user("Hi")], PromptOptions(chat_template_kwargs={"messages": []}))


@pytest.mark.parametrize(("ending", "expected"), [("###", "a ### b <end> c"), ("<end>", "a ### b ")])
def test_only_a_tag_after_the_templates_answers_ends_one(model, ending, expected):
    template = "{% for m in messages %}{{ m.content }}" + ending + "{% endfor %}"
    parser = ChatFormat(model.vocab, template).prepare([user("Hi")], PLAIN).parser()
    assert "".join(event.text for event in parser.feed("a ### b <end> c") + parser.finish()) == expected
