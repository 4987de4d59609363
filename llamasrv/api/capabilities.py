"""Finds out what a generating model can do, from its vocabulary and its chat template."""

from __future__ import annotations

from llamasrv import native
from llamasrv.chat import ChatFormat, ChatOptions
from llamasrv.errors import RequestError
from llamasrv.native import internals


def capabilities(model: native.Model, template: str, has_projector: bool) -> tuple[str, ...]:
    """Return the model's capabilities, in Ollama's words."""
    markers = internals.infill_tokens(model.vocab)
    found = {
        "completion": True,
        # A template that has no syntax for tools gets the generic one.
        "tools": bool(template),
        "insert": None not in (markers.prefix, markers.suffix, markers.middle),
        "vision": has_projector,
        "thinking": bool(template) and _thinks(model.vocab, template),
    }
    return tuple(name for name, is_able in found.items() if is_able)


def _thinks(vocab: native.Vocab, template: str) -> bool:
    try:
        ChatFormat(vocab, template).prepare([{"role": "user", "content": "Hi"}], ChatOptions(reasoning_effort="high"))
    except RequestError as error:
        return error.param != "reasoning_effort"
    return True
