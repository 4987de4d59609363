import pytest

from llamasrv.chat import ChatFormat, JsonSchema, PromptOptions
from llamasrv.errors import RequestError
from tests.chat.replies import accepts, parse

QWEN3, QWEN35, QWEN25 = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "Qwen-Qwen2.5-7B-Instruct"
LLAMA, GPT_OSS, DEEPSEEK = "meta-llama-Llama-3.1-8B-Instruct", "openai-gpt-oss-120b", "deepseek-ai-DeepSeek-V3.1"
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
QUESTION = {"role": "user", "content": "Hi"}


@pytest.fixture
def prefill(formats):
    def prepare(template, content, reasoning=None, **options):
        messages = [QUESTION, {"role": "assistant", "content": content, "reasoning_content": reasoning}]
        return formats(template, "synthetic").prepare(messages, PromptOptions(continue_final_message=True, **options))

    return prepare


@pytest.fixture
def vocab(vocabs):
    return vocabs("synthetic")


@pytest.mark.parametrize(
    ("template", "content", "reasoning", "ending"),
    [
        (QWEN25, "Hi", None, "Hi<|im_end|>\n<|im_start|>assistant\nHi"),
        (LLAMA, "```python\n", None, "assistant<|end_header_id|>\n\n```python\n"),
        (QWEN3, "It is ", None, "assistant\n<think>\n\n</think>\n\nIt is "),
        (QWEN35, "It", "Hm.", "assistant\n<think>\nHm.\n</think>\n\nIt"),
        (QWEN35, "<think>\nHm.\n</think>\n\nIt", None, "assistant\n<think>\nHm.\n</think>\n\nIt"),
        (QWEN3, "<think></think>", None, "assistant\n<think>\n\n</think>\n\n"),
        (GPT_OSS, "It", None, "<|start|>assistant<|channel|>final<|message|>It"),
        (GPT_OSS, "It", "Hm.", "analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>It"),
    ],
)
def test_an_answer_is_continued(prefill, vocab, template, content, reasoning, ending):
    turn = prefill(template, content, reasoning)
    assert vocab.decode(turn.tokens, special=True).endswith(ending)
    reply = parse(turn, ["\n<think>more"])
    assert (reply.text, reply.reasoning) == ("\n<think>more", "")


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize(("content", "reasoning"), [("", "Let me"), ("<think>\nLet me", None)])
@pytest.mark.parametrize(
    ("template", "ending"),
    [(QWEN3, "assistant\n<think>\n"), (QWEN35, "assistant\n<think>\n"), (DEEPSEEK, "<｜Assistant｜><think>")],
)
def test_unfinished_reasoning_is_continued(prefill, vocab, template, ending, content, reasoning, thinking):
    turn = prefill(template, content, reasoning, chat_template_kwargs={"enable_thinking": thinking})
    assert vocab.decode(turn.tokens, special=True).endswith(ending + "Let me")
    reply = parse(turn, [" see.</think>Yes"])
    assert (reply.reasoning, reply.text) == (" see.", "Yes")


def test_structured_output_starts_after_continued_reasoning(prefill, vocab):
    turn = prefill(QWEN3, "", "Let me", output=JsonSchema({"type": "integer"}))
    assert [accepts(turn.constraint, vocab, f" see.</think>\n\n{answer}") for answer in ("7", "x")] == [True, False]


def test_an_empty_message_is_an_ordinary_reply(prefill, formats):
    assert prefill(QWEN35, "").tokens == formats(QWEN35, "synthetic").prepare([QUESTION], PromptOptions()).tokens


@pytest.mark.parametrize(("content", "reasoning"), [("a</s>", None), ("", "a</s>"), ("a</s>", "b</s>")])
def test_markers_in_the_message_stay_text(prefill, vocab, content, reasoning):
    assert vocab.eos not in prefill(GPT_OSS, content, reasoning).tokens


def test_a_call_may_follow_where_the_format_allows_text_before_it(prefill, vocab):
    turn = prefill(QWEN25, "I will", tools=TOOLS)
    assert accepts(turn.constraint, vocab, f" look.\n{CALL}")
    assert parse(turn, [f" look.\n{CALL}"]).decoded == [("f", {})]
    for template in (LLAMA, GPT_OSS):
        turn = prefill(template, "I will", tools=TOOLS)
        assert turn.constraint is None or accepts(turn.constraint, vocab, " look.")
        assert parse(turn, [" look."]).text == " look."


@pytest.mark.parametrize(
    ("messages", "options", "reason"),
    [
        ([QUESTION], {}, "ends with an assistant message"),
        ([{"role": "assistant", "content": "a"}], {}, "at least one other"),
        ([QUESTION, {"role": "assistant", "tool_calls": TOOLS}], {}, "has tool calls"),
        ([QUESTION, {"role": "assistant", "content": "{"}], {"output": JsonSchema({})}, "structured output"),
        ([QUESTION, {"role": "assistant", "content": "a"}], {"tools": TOOLS, "tool_choice": "required"}, "required"),
    ],
)
def test_what_cannot_be_continued_is_refused(formats, messages, options, reason):
    with pytest.raises(RequestError, match=reason) as error:
        formats(QWEN25, "synthetic").prepare(messages, PromptOptions(continue_final_message=True, **options))
    assert error.value.param == "continue_final_message"


def test_a_template_that_drops_the_message_is_refused(vocab):
    messages = [QUESTION, {"role": "assistant", "content": "a"}]
    with pytest.raises(RequestError, match="leaves the last assistant message out"):
        ChatFormat(vocab, "{{ messages[0].content }}").prepare(messages, PromptOptions(continue_final_message=True))
