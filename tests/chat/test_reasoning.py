import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasrv.chat import ChatFormat, Choices, Gbnf, JsonSchema, PromptOptions, ReasoningDelta
from llamasrv.chat.prompt.effort import EFFORTS
from llamasrv.errors import RequestError
from tests.chat.replies import Reply, accepts, encode, generate, parse, visible_text

ASK = [{"role": "user", "content": "Why?"}]
ON = {"reasoning_effort": "high"}
QWEN3, QWEN35 = ("Qwen-Qwen3-0.6B", "qwen35"), ("Qwen3.5-4B", "qwen35")
GPT_OSS = ("openai-gpt-oss-120b", "synthetic")
# Template, vocabulary, and what the model writes before and after its reasoning.
REASONING_MODELS = [
    (*QWEN3, "<think>\n", "\n</think>\n\n"),
    (*QWEN35, "", "\n</think>\n\n"),
    ("Qwen3.5-4B", "llama-bpe", "", "\n</think>\n\n"),
    ("deepseek-ai-DeepSeek-V3.1", "synthetic", "", "</think>"),
    ("google-gemma-4-31B-it", "gemma-4", "<|channel>thought\n", "\n<channel|>"),
    (*GPT_OSS, "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]
reasoning_models = pytest.mark.parametrize(("template", "vocab_name", "opening", "closing"), REASONING_MODELS)


@reasoning_models
def test_reasoning_is_separated_from_the_answer_at_every_split(formats, vocabs, template, vocab_name, opening, closing):
    turn, vocab = formats(template, vocab_name).prepare(ASK, PromptOptions(**ON)), vocabs(vocab_name)
    text = visible_text(turn, vocab, encode(vocab, f"{opening}Hm, a < b.\nSo{closing}Because."))
    for chunks in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(turn, chunks) == Reply("Because.", "Hm, a < b.\nSo")
    assert turn.parser().feed(opening + "Hm") == [ReasoningDelta("Hm")]
    assert turn.constraint is None


@reasoning_models
@pytest.mark.parametrize("output", [JsonSchema({"const": 42}), Gbnf('root ::= "42"')])
def test_the_constraint_starts_after_the_thinking(formats, vocabs, template, vocab_name, opening, closing, output):
    turn, vocab = formats(template, vocab_name).prepare(ASK, PromptOptions(output=output, **ON)), vocabs(vocab_name)
    assert accepts(turn.constraint, vocab, f"{opening}Any words{closing}42")
    assert not accepts(turn.constraint, vocab, f"{opening}Any words{closing}43")
    assert not accepts(turn.constraint, vocab, f"{opening}42")


@reasoning_models
@pytest.mark.parametrize("budget", [0, 5])
def test_the_budget_forces_the_end(formats, vocabs, template, vocab_name, opening, closing, budget):
    options = PromptOptions(output=Choices(["yes"]), reasoning_budget=budget, **ON)
    turn, vocab = formats(template, vocab_name).prepare(ASK, options), vocabs(vocab_name)
    [letter] = encode(vocab, "x")
    thought = encode(vocab, opening.replace("<think>\n", "<think>")) + [letter] * budget

    def after_thinking():
        constraint = turn.constraint()
        for token in thought:
            assert constraint.allowed([token]) == 1
            constraint.accept(token)
        return constraint

    logits = np.zeros(vocab.size, np.float32)
    after_thinking().mask(logits, 0)
    assert np.flatnonzero(logits == 0).tolist() == after_thinking().forced()[:1]
    assert after_thinking().allowed([letter]) == 0
    assert parse(turn, visible_text(turn, vocab, thought + generate(after_thinking, vocab))) == Reply(
        "yes", "x" * budget
    )


@pytest.mark.parametrize(
    ("template", "budget", "thought", "closing"),
    [
        ("HuggingFaceTB-SmolLM3-3B", 2, "<think>\nSo", "\n</think>\n"),
        ("Qwen-Qwen3-0.6B", 2, "<think>\nSo", "\n</think>\n\n"),
        ("Qwen-Qwen3-0.6B", 3, "<think>\nSo\n", "</think>\n\n"),
        ("Qwen-Qwen3-0.6B", 0, "<think>", "\n\n</think>\n\n"),
        ("deepseek-ai-DeepSeek-V3.1", 1, "So", "</think>"),
    ],
)
def test_the_budget_closes_the_block_as_the_template_does(formats, vocabs, template, budget, thought, closing):
    vocab = vocabs("qwen35")
    constraint = formats(template, "qwen35").prepare(ASK, PromptOptions(reasoning_budget=budget, **ON)).constraint()
    for token in [token for part in thought.partition("<think>") for token in encode(vocab, part)]:
        constraint.accept(token)
    assert constraint.forced() == encode(vocab, closing)


def test_the_budget_lets_a_character_finish(formats, vocabs):
    turn = formats("deepseek-ai-DeepSeek-V3.1", "synthetic").prepare(ASK, PromptOptions(reasoning_budget=1, **ON))
    assert accepts(turn.constraint, vocabs("synthetic"), "é</think>Anything")
    assert not accepts(turn.constraint, vocabs("synthetic"), "éa</think>Anything")


def test_a_model_may_skip_thinking_that_the_prompt_did_not_open(formats, vocabs):
    turn = formats(*QWEN3).prepare(ASK, PromptOptions(output=Choices(["yes"])))
    assert accepts(turn.constraint, vocabs("qwen35"), "yes")
    assert parse(turn, "yes <think>") == Reply("yes <think>")


def test_effort_reaches_the_template(formats, vocabs):
    def prompt(model, **options):
        return vocabs(model[1]).decode(formats(*model).prepare(ASK, PromptOptions(**options)).tokens, special=True)

    assert "Reasoning: low" in prompt(GPT_OSS, reasoning_effort="minimal")
    assert prompt(QWEN35, reasoning_effort="low").endswith("<think>\n")
    assert prompt(QWEN35, reasoning_effort="none").endswith("</think>\n\n")
    assert prompt(QWEN35, chat_template_kwargs={"enable_thinking": False}).endswith("</think>\n\n")
    assert parse(formats(*QWEN35).prepare(ASK, PromptOptions(reasoning_effort="none")), "Hi") == Reply("Hi")


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        (["low", "medium", "xhigh"], "low low low medium xhigh xhigh xhigh"),
        (["low", "high", "max"], "low low low high high max max"),
        (["none", "minimal", "high"], "none minimal minimal high high high high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(model, levels, expected):
    check = f"{{% if reasoning_effort not in {levels} %}}{{{{ raise_exception('No') }}}}{{% endif %}}"
    source = "{% if reasoning_effort is defined %}" + check + "{% endif %}</think>{{ messages[0].content }}"
    chat = ChatFormat(model.vocab, source + " {{ reasoning_effort }}")
    prompts = [chat.prepare(ASK, PromptOptions(reasoning_effort=effort)).tokens for effort in EFFORTS]
    assert [model.vocab.decode(tokens).split()[-1] for tokens in prompts] == expected.split()


@pytest.mark.parametrize("template", ["google-gemma-4-31B-it", "deepseek-ai-DeepSeek-V3.1"])
def test_thinking_is_on_by_default(formats, template):
    default, on, off = (
        formats(template, "synthetic").prepare(ASK, PromptOptions(chat_template_kwargs=variables)).tokens
        for variables in ({}, {"enable_thinking": True}, {"enable_thinking": False})
    )
    assert default == on != off


@pytest.mark.parametrize("template", ["GLM-4.7-Flash", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "LFM2.5-8B-A1B"])
def test_earlier_thinking_stays_unless_it_is_turned_off(formats, vocabs, template):
    def prompt(**variables):
        messages = [*ASK, {"role": "assistant", "content": "So.", "reasoning_content": "I wonder."}, *ASK]
        turn = formats(template, "synthetic").prepare(messages, PromptOptions(chat_template_kwargs=variables))
        return vocabs("synthetic").decode(turn.tokens)

    assert "I wonder." in prompt()
    assert "I wonder." not in prompt(preserve_reasoning=False)


def test_thinking_left_in_history_is_dropped_as_the_template_would(formats):
    def tokens(answer):
        return formats(*QWEN3).prepare([*ASK, {"role": "assistant", "content": answer}, *ASK], PromptOptions()).tokens

    assert tokens("<think>\nHm\n</think>\n\nBecause.") == tokens("Because.")


@pytest.mark.parametrize("model", [QWEN3, GPT_OSS])
def test_thinking_before_a_call_goes_back_in_the_prompt(formats, vocabs, model):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    said = {"role": "assistant", "content": "Wait.", "reasoning_content": "I need f.", "tool_calls": [call]}
    turn = formats(*model).prepare([*ASK, said, {"role": "tool", "content": "1"}], PromptOptions())
    assert "I need f." in vocabs(model[1]).decode(turn.tokens)


def test_gpt_oss_thinks_and_then_calls_with_the_channel_first(formats, vocabs):
    turn = formats(*GPT_OSS).prepare(ASK, PromptOptions([{"type": "function", "function": {"name": "f"}}]))
    text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    text += "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}"
    assert accepts(turn.constraint, vocabs("synthetic"), text)
    assert parse(turn, text) == Reply("", "Hm", [["f", "{}"]])


@given(
    st.lists(
        st.sampled_from(
            ["<think>", "</think>", "<tool_call>", "\n", "<", "a", '{"name": "', "f", '"', ":", "{", "}", "\\"]
        )
    )
)
def test_any_text_parses_the_same_however_it_is_split(formats, parts):
    turn = formats(*QWEN3).prepare(ASK, PromptOptions([{"type": "function", "function": {"name": "f"}}]))
    assert parse(turn, parts) == parse(turn, "".join(parts)) == parse(turn, ["".join(parts)])


@pytest.mark.parametrize(
    "options", [{"reasoning_effort": "high"}, {"reasoning_effort": "lots"}, {"reasoning_budget": -1}]
)
def test_unsupported_reasoning_options_are_refused_by_name(smol, options):
    with pytest.raises(RequestError) as error:
        smol.prepare(ASK, PromptOptions(**options))
    assert [error.value.param] == list(options)
