"""Loads the scripted agent session in race_agent.toml, as the requests that its client would send."""

from __future__ import annotations

import json
import tomllib
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_name("race_agent.toml")


def requests(session: int) -> list[dict[str, Any]]:
    """Return the `messages`, `tools` and sampling options of each turn, in the shape of OpenAI's chat completions.

    The system prompt starts with the number of the `session`, so that it is not cached from another.
    """
    script = tomllib.loads(FILE.read_text(encoding="utf-8"))
    tools = [{"type": "function", "function": tool} for tool in script["tools"]]
    history: list[dict[str, Any]] = [{"role": "system", "content": f"Session {session}. {script['system']}"}]
    bodies = []
    for number, turn in enumerate(script["turns"]):
        if "user" in turn:
            history.append({"role": "user", "content": turn["user"]})
        bodies.append({"messages": list(history), "tools": tools, **script["options"]})
        history += _scripted_reply(turn, call_id=f"call{number:05}")
    return bodies


def _scripted_reply(turn: dict[str, Any], call_id: str) -> list[dict[str, Any]]:
    """Return the assistant's message, and the tool's if it makes a call."""
    if "text" in turn:
        return [{"role": "assistant", "content": turn["text"]}]
    function = {"name": turn["call"]["name"], "arguments": json.dumps(turn["call"]["arguments"])}
    return [
        {"role": "assistant", "content": "", "tool_calls": [{"id": call_id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": call_id, "content": turn["result"]},
    ]
