"""Puts the template variable `documents` in the prompt, whether or not the template knows it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from llamasrv.chat.prompt.marks import Marks, renders_whole
from llamasrv.chat.prompt.template import Template

_INSTRUCTIONS = "Use these documents where they help you to answer."


def for_template(template: Template, documents: Any) -> Any | None:
    """Return `documents` in a form that the template renders whole, or None if there is none."""

    def render(value: Any) -> str:
        return template.probe([{"role": "user", "content": "a"}], variables={"documents": value})

    if "documents" not in template.source:
        return None
    if renders_whole(render, documents, _marked):
        return documents
    numbered = [{"doc_id": number, "text": _text(one)} for number, one in enumerate(_listed(documents), 1)]
    return numbered if renders_whole(render, numbered, _marked) else None


def as_instructions(documents: Any) -> str:
    """Return the text for the system message, for a template that does not render `documents`."""
    return "\n\n".join([_INSTRUCTIONS, *(f"<document>\n{_text(one)}\n</document>" for one in _listed(documents))])


def _listed(documents: Any) -> list[Any]:
    return list(documents) if isinstance(documents, list | tuple) else [documents]


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "\n".join(f"{key}: {_text(item)}" for key, item in value.items())
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _marked(value: Any, marks: Marks) -> Any:
    if isinstance(value, Mapping):
        return {key: _marked(item, marks) for key, item in value.items()}
    return [_marked(item, marks) for item in value] if isinstance(value, list | tuple) else marks.add(value)
