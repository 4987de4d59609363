"""Reads the `chat_template` option, and gives a model its chat format."""

from __future__ import annotations

import json
import re
from pathlib import Path

from llamasrv import native
from llamasrv.chat import ChatFormat
from llamasrv.chat.prompt.template import Template
from llamasrv.errors import RequestError


def chat_format_for(model: native.Model, template: str | None, tool_format: str | None = None) -> ChatFormat:
    """Return the model's chat format, with the Jinja text `template` if there is one, or else with its own."""
    tool_template = None if template else model.metadata.get("tokenizer.chat_template.tool_use")
    return ChatFormat(model.vocab, template or model.chat_template, tool_template, tool_format)


def read_template(given: str | None) -> str | None:
    """Return the `chat_template` option as Jinja text, reading its file if it is a path. Refuses a useless one."""
    if given is None:
        return None
    try:
        text = given if "{" in given else Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise RequestError(f"chat_template is neither Jinja nor a UTF-8 file of it: {error}", "chat_template") from None
    source = _template_in_json(text)
    if not source.strip() or Template(source, "", "").drops_user_message:
        raise RequestError(
            "chat_template leaves the user's message out of the prompt. It must be Jinja that renders `messages`, "
            "such as a model's chat_template.jinja or chat_template.json: a field like {prompt} is not filled in.",
            "chat_template",
        )
    return source


def _template_in_json(text: str) -> str:
    """Return the default template of a chat_template.json or tokenizer_config.json, or `text` if it is no such file."""
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        if re.match(r'\s*\{\s*["\']', text) and re.search(r"""["']chat_template["']\s*:""", text):
            raise RequestError(f"chat_template is not valid JSON: {error}", "chat_template") from None
        return text
    if not isinstance(settings, dict):
        return text
    found = settings.get("chat_template")
    for template in found if isinstance(found, list) else [{"name": "default", "template": found}]:
        match template:
            case {"name": "default", "template": str(source)}:
                return source
    raise RequestError(
        'chat_template is JSON with no default template under "chat_template". Give the model\'s chat_template.jinja.',
        "chat_template",
    )
