"""With no options, each of llama.cpp's templates gives the prompt that llama-server's `/apply-template` gives."""

import json

import pytest

from llamasrv import native
from llamasrv.chat import ChatFormat, PromptOptions
from llamasrv.chat.prompt.tokenizer import _BREAK
from llamasrv.profiling import servers
from tests.chat.templates import PATHS
from tests.support.baseline import NEEDS_BASELINE, baseline  # noqa: F401

pytestmark = NEEDS_BASELINE

SYSTEM, ASK = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it warm in Oslo?"}
ANSWER = {"role": "assistant", "content": "It is not.", "reasoning_content": "Oslo is far north."}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "A name."}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Look it up.", "parameters": PARAMETERS}}]
CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "weather", "arguments": json.dumps({"city": "Oslo"})},
}
EXCHANGE = [
    {"role": "assistant", "content": "", "reasoning_content": "I need the tool.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "name": "weather", "content": "7 degrees"},
]
CASES = {
    "question": {"messages": [ASK]},
    "system": {"messages": [SYSTEM, ASK]},
    "history": {"messages": [SYSTEM, ASK, ANSWER, {"role": "user", "content": "And in Rome?"}]},
    "tools": {"messages": [SYSTEM, ASK], "tools": TOOLS},
    "result": {"messages": [SYSTEM, ASK, *EXCHANGE], "tools": TOOLS},
}
WITH_TOOLS = ("tools", "result")
# Each reason, with the cases that it concerns and the templates for which it does.
DIFFERENCES = [
    (
        "The template leaves the tools out, so we describe them in the system message.",
        WITH_TOOLS,
        "HuggingFaceTB-SmolLM3-3B deepseek-ai-DeepSeek-R1-Distill-Llama-8B deepseek-ai-DeepSeek-R1-Distill-Qwen-32B "
        "deepseek-ai-DeepSeek-V3.1 fireworks-ai-llama-3-firefunction-v2 google-gemma-2-2b-it llama-cpp-rwkv-world "
        "microsoft-Phi-3.5-mini-instruct",
    ),
    (
        "We cannot parse the template's syntax for calls, so we ask for the generic one.",
        WITH_TOOLS,
        "CohereForAI-c4ai-command-r-plus-tool_use MiniMax-M3",
    ),
    (
        "The template leaves earlier calls out, so we write them into the message.",
        ["result"],
        "LFM2-8B-A1B LFM2.5-Instruct ibm-granite-granite-3.3-2B-Instruct",
    ),
    ("The template does not escape the strings of a call, so we write it ourselves.", ["result"], "LFM2.5-8B-A1B"),
    ("The template drops the system message after a result.", ["result"], "mistralai-Mistral-Nemo-Instruct-2407"),
    (
        "The template has no system role. We join that text to the user's with a blank line, and not with one break.",
        ["system", "history"],
        "google-gemma-2-2b-it",
    ),
    ("llama-server drops an answer that has reasoning.", ["history"], "unsloth-mistral-Devstral-Small-2507"),
]


@pytest.mark.parametrize("name", PATHS)
def test_the_prompt_is_llama_servers(baseline, tiny, name):  # noqa: F811
    listed = {case for _, cases, names in DIFFERENCES if name in names.split() for case in cases}
    command = [str(baseline / "llama-server"), "-m", str(tiny()), "--port", "{port}", "-t", "1", "--no-warmup"]
    with (
        servers.serving("llama-server", [*command, "--chat-template-file", str(PATHS[name])]) as (_, client),
        native.Model(tiny(), vocab_only=True) as model,
    ):
        chat = ChatFormat(model.vocab, PATHS[name].read_text(encoding="utf-8"))
        for case, body in CASES.items():
            if case not in listed:
                assert our_prompt(chat, body) == client.call("/apply-template", body)["prompt"].removeprefix("<s>")


def our_prompt(chat, body):
    """The text before it is tokenized, without the breaks that keep a message from forming a marker."""
    texts = []
    chat.prepare(body["messages"], PromptOptions(body.get("tools", ()), "none"), lambda text, _: texts.append(text))
    return texts[0].replace(_BREAK, "").removeprefix("<s>")
