"""Finds out what a generating model can do, from its vocabulary and its chat template."""

from __future__ import annotations

from llamasrv import native
from llamasrv.chat import ChatFormat


def capabilities(model: native.Model, template: str, has_projector: bool) -> tuple[str, ...]:
    """Return the model's capabilities, in Ollama's words."""
    markers = model.vocab.infill_tokens
    found = {
        "completion": True,
        # A template that has no syntax for tools gets the generic one.
        "tools": bool(template),
        "insert": None not in (markers.prefix, markers.suffix, markers.middle),
        "vision": has_projector,
        "thinking": bool(template) and ChatFormat(model.vocab, template).thinks(),
    }
    return tuple(name for name, is_able in found.items() if is_able)
