"""Detects, parses and constrains the reasoning ("thinking") block that some models write before they answer."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from llamasrv.chat.constraints import ConstraintCompiler, ConstraintFactory
from llamasrv.chat.lark import LarkBuilder
from llamasrv.chat.markup import common_start
from llamasrv.chat.parser import ParseCoroutine, Scanner
from llamasrv.chat.prompt.template import Message, Template
from llamasrv.constraints.base import Constraint
from llamasrv.constraints.combine import Concat, Unconstrained


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning block."""

    start: str
    end: str
    suffix: str = ""
    """The text that follows `end`."""
    newline: str = ""
    """The line break between each marker and the reasoning, if the template writes one."""
    is_default: bool = True
    """Whether reasoning is on unless a request turns it off, as in llama-server."""

    def is_open(self, prompt: str) -> bool:
        """Whether the prompt ends with `start`, so that the reply begins inside the block."""
        return prompt.rstrip().endswith(self.start.strip())

    def is_closed(self, prompt: str) -> bool:
        """Whether the prompt ends with a complete block, which is how templates turn reasoning off."""
        return prompt.rstrip().endswith(self.end)

    def split_content(self, message: Message) -> Message:
        """Move reasoning that a client left in an assistant message's content to `reasoning_content`.

        The template would do this itself, but cannot find the markers once they are escaped.
        """
        if message["role"] != "assistant" or self.end not in message["content"] or "reasoning_content" in message:
            return message
        parts = message["content"].split(self.end)
        thought = parts[0].split(self.start)[-1].strip("\n")
        return {**message, "content": parts[-1].lstrip("\n"), "reasoning_content": thought}

    def parse(self, scanner: Scanner, is_open: bool, call_opening: str = "") -> ParseCoroutine[None]:
        """Parse the reasoning block, if the reply has one. `call_opening` ends the block too, and is left unread."""
        start = self.start.lstrip("\n")
        if is_open or (yield from scanner.consume(start, "\n" + start)):
            yield from scanner.skip("\n")
            ends = [newline + end for end in (self.end, call_opening) if end for newline in ("\n", "")]
            found = yield from scanner.read_until(*ends, sink=scanner.emit_reasoning)
            if not found.endswith(self.end):
                scanner.unread = call_opening + scanner.unread
            elif self.suffix:
                yield from scanner.consume(self.suffix, "\n")

    def constrain(
        self,
        answer: ConstraintFactory | None,
        compiler: ConstraintCompiler,
        is_open: bool,
        budget: int | None,
        call_token: int | None = None,
    ) -> ConstraintFactory:
        """Allow free-form reasoning of at most `budget` tokens, and then what `answer` allows.

        `call_token` ends the reasoning too, as the first token of the answer.
        """
        start = "" if is_open else self.start

        def write(lark: LarkBuilder) -> str:
            return f"{lark.with_markers(start)} {lark.until(self.end)} {lark.with_markers(self.suffix)}"

        block = compiler.lark((self, start), write, "reasoning")
        if budget is not None:
            # A model may not take the end marker as one unless it stands as the template writes it.
            after_start = self.newline if budget == 0 and start and not start.endswith("\n") else ""
            closing = after_start + self.newline + self.end + self.suffix
            block = compiler.with_budget(block, len(compiler.tokenizer.encode_with_markers(start)) + budget, closing)

        def with_reasoning() -> Constraint:
            return Concat(block(), (answer or Unconstrained)(), call_token)

        return with_reasoning if is_open else compiler.either(with_reasoning, answer, [start])


HARMONY = ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant")

# The formats that are not a pair of tags named for thinking, each with the text that identifies its templates.
_IRREGULAR = {
    HARMONY.start: HARMONY,
    "<channel|>": ReasoningFormat("<|channel>thought\n", "<channel|>"),  # Gemma 4
    "<|inner_suffix|>": ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>", is_default=False),  # Apertus
    "<|begin|>assistant<|think|>": ReasoningFormat("<|think|>", "<|end|>", "<|begin|>assistant"),  # Solar
    "<|content_thinking|>": ReasoningFormat("<|content_thinking|>", "<|end_message|>", "<|message_model|>"),  # Inkling
    " to=self": ReasoningFormat(" to=self<|message|>", "<|eom|>", "<|start|>assistant"),  # Muse
    "<|end_of_msg|>": ReasoningFormat("<|open|>think<|sep|>", "<|close|>think<|sep|>"),  # Kimi K3
    "[BEGIN FINAL RESPONSE]": ReasoningFormat("Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]", "\n"),
}
_CLOSING_TAG = re.compile(r"</[\w:|]*think(?::\w+)?>|\[/THINK\]|<\|END_THINKING\|>")
_THOUGHT = "probe-thought"


def find_reasoning_format(template: Template) -> ReasoningFormat | None:
    """Detect the template's reasoning format, or return None if it has none."""
    question = [{"role": "user", "content": "a"}]
    answer = {"role": "assistant", "content": "probe-answer", "reasoning_content": _THOUGHT}
    prompt = template.probe(question)
    turn = template.probe([*question, answer], add_generation_prompt=False)
    turn = turn.removeprefix(common_start(prompt, turn))
    found = next((candidate for text, candidate in _IRREGULAR.items() if text in template.source), None)
    if found and found.suffix.strip():
        # The suffix starts a new message. If the prompt does not start the first one, the model does.
        is_started = prompt.endswith(found.suffix) or not turn.startswith(found.suffix)
        return found if is_started else ReasoningFormat(found.suffix + found.start, found.end)
    # A template may put its tags together from parts, so what it renders comes first.
    if not (found := found or _pair_of_tags(turn.partition(_THOUGHT)[2] + template.source)):
        return None
    source = template.source.replace("\\n", "\n")
    if found.start + "\n" in source or "\n" + found.end in source:
        found = replace(found, newline="\n")
    if turn.startswith("\n" + found.start):
        found = replace(found, start="\n" + found.start)
    prompt = template.probe(question, variables={"enable_thinking": False})
    if found.is_closed(prompt):
        return replace(found, suffix=prompt.rpartition(found.end)[2])
    gap = re.search(re.escape(found.end) + r"(\s*)probe-answer", turn)
    return replace(found, suffix=gap[1]) if gap else found


def _pair_of_tags(text: str) -> ReasoningFormat | None:
    if not (found := _CLOSING_TAG.search(text)):
        return None
    end = found[0]
    return ReasoningFormat(end.replace("/", "").replace("END_", "START_"), end, "\n\n" if end == "</think>" else "")
