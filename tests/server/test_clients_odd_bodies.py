"""Fuzzes the routes that translate nested input: a body with any one value changed gets a 200 or a 400."""

import copy

import httpx
import pytest

from tests.server.forcing import OSLO, WEATHER

ODD = [None, True, -1, "", "x", [], [None], {}, {"type": []}]
TEXT = {"type": "text", "text": "a"}
BODIES = {
    "/v1/messages/count_tokens": {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [TEXT]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "1", "name": "weather", "input": {}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]},
        ],
        "tools": [{"name": "weather", "description": "a", "input_schema": OSLO}],
        "tool_choice": {"type": "tool", "name": "weather"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    "/v1/responses/input_tokens": {
        "input": [
            {"role": "user", "content": [TEXT]},
            {"type": "reasoning", "summary": [TEXT]},
            {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [TEXT]},
        ],
        "tools": [{"type": "function", **WEATHER}],
        "tool_choice": {"type": "function", "name": "weather"},
        "reasoning": {"effort": "none"},
    },
}


def variants(value):
    """Yield copies of `value`, each with one nested item replaced by an odd one."""
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        for other in [*ODD, *variants(value[key])]:
            changed = copy.copy(value)
            changed[key] = other
            yield changed


@pytest.mark.slow
@pytest.mark.parametrize("route", BODIES)
def test_no_changed_value_is_a_server_error(url, route):
    with httpx.Client(base_url=url, timeout=None) as client:
        assert client.post(route, json=BODIES[route]).status_code == 200
        for body in variants(BODIES[route]):
            assert client.post(route, json=body).status_code in (200, 400), body
