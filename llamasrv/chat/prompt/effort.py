"""Turns the reasoning options into template variables, with llama-server's defaults."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, get_args

from llamasrv.chat.options import PromptOptions
from llamasrv.chat.prompt.template import Template
from llamasrv.chat.reasoning import ReasoningFormat
from llamasrv.errors import RequestError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)

_COMMON_LEVELS = ("low", "medium", "high")
_UNKNOWN_LEVEL = "a-level-to-look-for"


class EffortLevels:
    """The levels of reasoning effort that one template has."""

    def __init__(self, template: Template, reasoning: ReasoningFormat | None) -> None:
        self._template = template
        self._reasoning = reasoning

    def resolve(self, options: PromptOptions) -> tuple[dict[str, Any], int | None]:
        """Validate the reasoning options, and return all of the template's variables and the token budget."""
        effort, budget, given = options.reasoning_effort, options.reasoning_budget, options.chat_template_kwargs or {}
        if budget is not None and (not isinstance(budget, int) or isinstance(budget, bool) or budget < 0):
            raise RequestError("reasoning_budget must be a number of tokens, 0 or more", "reasoning_budget")
        if effort is not None and effort not in EFFORTS:
            raise RequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}", "reasoning_effort")
        if effort not in (None, "none") and not self._reasoning:
            problem = "This model's chat template has no reasoning. Leave out reasoning_effort"
            raise RequestError(problem, "reasoning_effort")
        if not isinstance(given, Mapping):
            raise RequestError("chat_template_kwargs must be an object", "chat_template_kwargs")
        by_default = bool(self._reasoning and self._reasoning.is_default)
        variables = {"enable_thinking": effort != "none" if effort else by_default}
        variables |= _history_variables(keep=given.get("preserve_reasoning") is not False)
        level = given.get("reasoning_effort") or (effort and self._nearest(effort))
        return {**variables, **(_level_variables(level) if level else {}), **given}, 0 if effort == "none" else budget

    def _nearest(self, effort: str) -> str | None:
        """Return the template's level that is nearest to `effort`, and of two the higher."""
        levels = [level for level in self._levels if level != "none" or effort == "none"]
        distances = {level: abs(EFFORTS.index(level) - EFFORTS.index(effort)) for level in reversed(levels)}
        return min(distances, key=distances.__getitem__, default=None)

    @cached_property
    def _levels(self) -> list[str]:
        """The levels that the template names and does not refuse, the lowest first."""
        named = {level for level in EFFORTS if re.search(f"[\"']{level}[\"']", self._template.source)}
        # One that prints any level, as gpt-oss's does, leaves it to the model, which knows only the common ones.
        if not named - {"none"} or _UNKNOWN_LEVEL in self._render(_UNKNOWN_LEVEL):
            named.update(_COMMON_LEVELS)
        return [level for level in EFFORTS if level in named and self._render(level)]

    def _render(self, level: str) -> str:
        variables = {"enable_thinking": True, **_level_variables(level)}
        return self._template.probe([{"role": "user", "content": "a"}], variables=variables)


def _level_variables(level: Any) -> dict[str, Any]:
    return {"reasoning_effort": level, "reasoning_strength": level}


def _history_variables(*, keep: bool) -> dict[str, bool]:
    """Return the variables that say whether earlier turns keep their reasoning, which keeps their prefix cached too."""
    kept = dict.fromkeys(("preserve_reasoning", "preserve_thinking"), keep)
    return kept | dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), not keep)
