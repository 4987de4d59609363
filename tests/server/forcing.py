"""Tools, schemas and a chat template that force a small model's output, so that tests can predict it."""

import json
from contextlib import contextmanager
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel

from llamasrv import LLM
from tests.support.servers import serving

HELLO = [{"role": "user", "content": "Hello"}]
TOO_LONG = "word " * 3000
OSLO = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "parameters": OSLO, "strict": True}
THINKING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ m.content + '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n<think>\\n' }}"
    "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"
)


class Place(BaseModel):
    city: Literal["Oslo"]


def literal(text):
    """A GBNF grammar that allows only `text`."""
    return f"root ::= {json.dumps(text, ensure_ascii=False)}"


def strict_client(url, key="none"):
    return OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


@contextmanager
def thinking_server(model_path):
    """Serve the model so that its output starts inside a reasoning block, with a context of about 96 tokens."""
    with LLM(model_path, n_ctx=96, chat_template=THINKING) as llm, serving(llm) as url:
        yield url


def endless_calls(vocab):
    """Return a `logit_bias` under which a list of tool calls never closes."""
    return {token: -100 for token in range(vocab.size) if "]" in vocab.text(token)}
