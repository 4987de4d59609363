"""The block of thinking that some models write before they answer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from llamasrv.chat.constraints import Compiler, Maker
from llamasrv.chat.lark import Lark
from llamasrv.chat.options import ChatOptions
from llamasrv.chat.parser import Reading, Scanner
from llamasrv.chat.template import Message, Template
from llamasrv.engine.constraint import Constraint
from llamasrv.engine.grammars.combine import Budget, Free, Then
from llamasrv.errors import RequestError

# Templates that know of efforts know three.
_EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "high"}


@dataclass(frozen=True)
class Thinking:
    """How a model marks its thinking. `gap` follows the block, and `answer` comes before any answer that is no call."""

    start: str
    end: str
    gap: str = ""
    answer: str = ""

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.start.rstrip())

    def is_closed(self, prompt: str) -> bool:
        """Whether the prompt holds a whole block for this turn, as templates write to switch thinking off."""
        return prompt.rstrip().endswith(self.end)

    def lift(self, message: Message) -> Message:
        """Move thinking that a client left in an answer to its own field, as the template would if it saw markers."""
        if message["role"] != "assistant" or self.end not in message["content"] or "reasoning_content" in message:
            return message
        parts = message["content"].split(self.end)
        thought = parts[0].split(self.start)[-1].strip("\n")
        return {**message, "content": parts[-1].lstrip("\n"), "reasoning_content": thought}

    def read(self, scanner: Scanner, is_open: bool) -> Reading[None]:
        """Read the block, if the reply has one."""
        if is_open or (yield from scanner.takes(self.start, "\n" + self.start)):
            yield from scanner.skip("\n")
            yield from scanner.until("\n" + self.end, self.end, sink=scanner.reasoning)
            if self.gap:
                yield from scanner.takes(self.gap, "\n")

    def before(self, answer: Maker | None, compiler: Compiler, is_open: bool, budget: int | None) -> Maker:
        """Free thinking of at most `budget` tokens, and then what `answer` allows."""
        start = "" if is_open else self.start

        def write(lark: Lark) -> str:
            return f"{lark.marked(start)} {lark.until(self.end)} {lark.marked(self.gap)}"

        block = compiler.lark((self, start), write, "reasoning")
        opening, closing = map(compiler.tokenizer.encode_marked, (start, self.end + self.gap))

        def think() -> Constraint:
            thought = block() if budget is None else Budget(block(), len(opening) + budget, closing)
            return Then(thought, (answer or Free)())

        return think if is_open else compiler.either(think, answer, start)


HARMONY = Thinking("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>")

_STYLES = (
    Thinking("<think>", "</think>", "\n\n"),
    Thinking("<|channel>thought\n", "<channel|>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<seed:think>", "</seed:think>"),
)


def find_thinking(template: Template) -> Thinking | None:
    """How the template's model marks its thinking, if it thinks."""
    if HARMONY.start in template.source:
        return HARMONY
    style = next((style for style in _STYLES if style.end in template.source), None)
    if style is None:
        return None
    prompt = template.probe([{"role": "user", "content": "a"}], variables={"enable_thinking": False})
    return replace(style, gap=prompt.rpartition(style.end)[2]) if style.is_closed(prompt) else style


def read_reasoning(options: ChatOptions, thinking: Thinking | None) -> tuple[dict[str, Any], int | None]:
    """The template's variables and the token budget that the options amount to."""
    effort, budget = options.reasoning_effort, options.reasoning_budget
    if budget is not None and (not isinstance(budget, int) or isinstance(budget, bool) or budget < 0):
        raise RequestError("reasoning_budget must be a number of tokens, 0 or more", "reasoning_budget")
    if effort is None:
        return {}, budget
    if not isinstance(effort, str) or effort not in _EFFORTS:
        raise RequestError(f"reasoning_effort must be one of {', '.join(_EFFORTS)}", "reasoning_effort")
    if thinking is None and effort != "none":
        raise RequestError(
            "This model's chat template has no reasoning. Leave out reasoning_effort", "reasoning_effort"
        )
    variables = {"reasoning_effort": _EFFORTS[effort], "enable_thinking": effort != "none"}
    return variables, 0 if effort == "none" else budget
