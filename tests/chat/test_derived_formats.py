"""Every chat template in llama.cpp's source that has a syntax for tool calls, on a vocabulary made of its own tags."""

import json
import re
from itertools import pairwise

import pytest

from llamasrv import native
from llamasrv.chat import ChatFormat, PromptOptions
from llamasrv.chat.prompt.template import Template
from llamasrv.chat.tools import Toolset
from tests.chat.conftest import write_vocab
from tests.chat.replies import accepts, encode, parse, visible_text
from tests.chat.tool_samples import ARGUMENTS, ASK, TOOLS

# All but three: Command R+, FireFunction 2 and MiniMax M3.
NATIVE = """
    Apertus-8B-Instruct Apriel-1.6-15b-Thinker-fixed Bielik-11B-v3.0-Instruct ByteDance-Seed-OSS Cohere2MoE
    CohereForAI-c4ai-command-r7b-12-2024-tool_use GLM-4.6 GLM-4.7-Flash GigaChat3-10B-A1.8B GigaChat3.1-10B-A1.8B
    IFM-K2-Horizon Kimi-K2-Instruct Kimi-K2-Thinking Kimi-K3 LFM2-8B-A1B LFM2.5-8B-A1B LFM2.5-Instruct LFM2.5-VL LFM3
    MiMo-VL MiniMax-M1 MiniMax-M2 Mistral-Small-3.2-24B-Instruct-2506 NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
    NVIDIA-Nemotron-Nano-v2 NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use
    NousResearch-Hermes-3-Llama-3.1-8B-tool_use Qwen-QwQ-32B Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B Qwen3-Coder
    Qwen3.5-4B Reka-Edge Spark2.5 StepFun3.5-Flash deepseek-ai-DeepSeek-R1-Distill-Llama-8B
    deepseek-ai-DeepSeek-R1-Distill-Qwen-32B deepseek-ai-DeepSeek-V3.1 deepseek-ai-DeepSeek-V3.2
    deepseek-ai-DeepSeek-V4-Flash-0731 deepseek-ai-DeepSeek-V4 google-gemma-4-31B-it
    ibm-granite-granite-3.3-2B-Instruct ibm-granite-granite-4.0 ibm-granite-granite-4.1 inclusionai-ling-3.0-flash
    llama-cpp-deepseek-r1 llm-jp-llm-jp-4.1-8b-thinking meetkai-functionary-medium-v3.1
    meetkai-functionary-medium-v3.2 meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct
    meta-llama-Llama-3.3-70B-Instruct mistralai-Ministral-3-14B-Reasoning-2512 mistralai-Mistral-Nemo-Instruct-2407
    moonshotai-Kimi-K2 muse-glimmer muse-spark openai-gpt-oss-120b openbmb-MiniCPM5-1B poolside-Laguna-S-2.1
    poolside-Laguna-XS-2.1 poolside-Laguna-XS.2 tencent-Hy3 thinkingmachines-Inkling-2-Small
    thinkingmachines-Inkling unsloth-Apriel-1.5 unsloth-mistral-Devstral-Small-2507 upstage-Solar-Open-100B
""".split()  # noqa: SIM905
QUICK = {"Cohere2MoE", "GLM-4.6", "Kimi-K2-Instruct", "deepseek-ai-DeepSeek-V4", "openbmb-MiniCPM5-1B"}
DEFINITIONS = [tool.definition for tool in Toolset.from_options(PromptOptions(TOOLS)).offered]
SPECIAL = re.compile(r"<[|｜][^<>\s'\"]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_key|arg_value)>|｜DSML｜")
# Where the last tag of an answer is not the token that ends generation.
END_TOKENS = {"GigaChat3-10B-A1.8B": "</s>", "upstage-Solar-Open-100B": "<|flush|>"}


class Model:
    def __init__(self, name, source, folder):
        self.name = name
        rendered = Template(source, "<s>", "</s>").probe(
            [*ASK, {"role": "assistant", "content": "Done."}], add_generation_prompt=False
        )
        after = rendered.partition("Done.")[2].partition("<|START_OF_TURN")[0].split()
        ending = "".join(after) or "</s>"
        eos = ending if "<" not in ending else re.findall("<[^<>]+>", ending)[-1]
        eos = END_TOKENS.get(name, eos)
        tags = dict.fromkeys(["<s>", eos, *SPECIAL.findall(source + rendered)])
        self.model = native.Model(write_vocab(folder / "vocab.gguf", list(tags)), vocab_only=True)
        self.vocab = self.model.vocab
        self.chat = ChatFormat(self.vocab, source)

    def turn(self, messages=ASK, **options):
        return self.chat.prepare(messages, PromptOptions(TOOLS, **options))

    def reply(self, calls=(), content=""):
        """What the model would write after the prompt: the message as the template renders it, with its reasoning."""
        chat, tools = self.chat, self.chat._tool_format
        message = {"content": content}
        if calls:
            functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
            message["tool_calls"] = [
                {"id": f"a1b2c3d4{index}", "type": "function", "function": function}
                for index, function in enumerate(functions)
            ]
            [message] = tools.format_history([{"role": "assistant", **message}])
        text = chat._probe.reply(message, DEFINITIONS)
        reasoning, prompt = chat._reasoning, self.vocab.decode(self.turn().tokens, special=True)
        if reasoning is None or reasoning.is_closed(prompt):
            return "", text
        start = "" if reasoning.is_open(prompt) else reasoning.start
        return "Hmm.", f"{start}Hmm.{reasoning.end}{reasoning.suffix}{text}"

    def check(self, calls=(), content="", **options):
        (thought, text), turn = self.reply(calls, content), self.turn(**options)
        if not accepts(turn.constraint, self.vocab, text):
            pytest.fail(f"The grammar rejects {text!r}")
        seen = visible_text(turn, self.vocab, encode(self.vocab, text))
        for chunks in [seen, *([seen[:cut], seen[cut:]] for cut in range(len(seen)))]:
            reply = parse(turn, chunks)
            assert (reply.reasoning, reply.text.strip(), reply.decoded) == (thought, content, list(calls)), chunks
        return text


@pytest.fixture(
    scope="module", params=[name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in NATIVE]
)
def family(request, sources, tmp_path_factory):
    return Model(request.param, sources(request.param), tmp_path_factory.mktemp("vocab"))


def test_calls_are_constrained_and_parsed_in_the_templates_own_syntax(family):
    assert not family.chat.describe_tools().startswith("generic: ")
    search = ("search", dict(reversed(ARGUMENTS.items())) | {"query": 'a "b" \\ {c}: [d],\n<e> '})
    calls = [search, ("now", {})] if family.chat._tool_format.syntax.separator is not None else [search]
    family.check(calls, tool_choice="required")
    text = family.check(calls)
    if family.name != "deepseek-ai-DeepSeek-R1-Distill-Llama-8B":  # Its template leaves a lone call's block open.
        family.check([("now", {})])
    turn = family.turn(tool_choice="required")
    assert not accepts(turn.constraint, family.vocab, text.replace("mile", "foot"))
    assert not accepts(turn.constraint, family.vocab, family.reply([("search", {"count": 3})])[1])


def test_an_answer_comes_without_its_markers_and_reasoning(family):
    family.check(content="It is 5 {a} <3")


def test_the_prompt_has_the_tools_the_calls_and_their_results(family):
    call = {"id": "call_1", "type": "function", "function": {"name": "search", "arguments": json.dumps(ARGUMENTS)}}
    messages = [*ASK, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "call_1", "content": "Found it."})
    prompt = family.vocab.decode(family.turn(messages).tokens, special=True)
    assert "Search the web." in prompt
    assert (prompt.count("Norge"), prompt.count("Found it.")) == (1, 1)


def test_a_further_call_leaves_the_prompt_up_to_the_last_result_unchanged(family):
    messages, prompts = [{"role": "system", "content": "Be brief."}, *ASK], []
    for index in range(3):
        call = {"id": f"call_{index}", "type": "function", "function": {"name": "now", "arguments": "{}"}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Noon."})
        prompts.append(family.vocab.decode(family.turn(messages).tokens, special=True))
    for before, after in pairwise(prompts):
        assert after.startswith(before.rpartition("Noon.")[0])
