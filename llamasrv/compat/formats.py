"""Chat templates for the common values of llama-cpp-python's `chat_format`."""

from __future__ import annotations

from llamasrv.errors import RequestError

_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}"
)
_LLAMA_3 = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content + '<|eot_id|>' }}{% endfor %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}"
)
_LLAMA_2 = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + ' ' + eos_token }}"
    "{% elif m.role == 'user' %}{{ bos_token + '[INST] ' }}"
    "{% if loop.index0 == 1 and messages[0].role == 'system' %}"
    "{{ '<<SYS>>\\n' + messages[0].content + '\\n<</SYS>>\\n\\n' }}{% endif %}"
    "{{ m.content + ' [/INST]' }}{% endif %}{% endfor %}"
)
# These two have no system role. The chat layer notices, and moves such text into the first user message.
_MISTRAL = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}{{ '[INST] ' + m.content + ' [/INST]' }}"
    "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
_GEMMA = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else 'user') + '\\n' + m.content + '<end_of_turn>\\n' }}"
    "{% endfor %}{{ '<start_of_turn>model\\n' }}"
)

TEMPLATES = {
    "chatml": _CHATML,
    "chatml-function-calling": _CHATML,
    "qwen": _CHATML,
    "llama-2": _LLAMA_2,
    "llama-3": _LLAMA_3,
    "mistral-instruct": _MISTRAL,
    "gemma": _GEMMA,
}
# In llama-cpp-python these select an image handler. Here the projector handles images, with the model's own template.
VISION_FORMATS = (
    *("llava-1-5", "llava-1-6", "obsidian", "moondream", "nanollava", "llama-3-vision-alpha"),
    *("minicpm-v-2.6", "qwen2.5-vl", "mtmd", "gemma4"),
)


def chat_template(chat_format: str) -> str | None:
    """Return the Jinja template for `chat_format`, or None to use the model's own."""
    if chat_format in ("chat_template.default", *VISION_FORMATS):
        return None
    if chat_format not in TEMPLATES:
        raise RequestError(
            f"chat_format {chat_format[:40]!r} is not one of {', '.join(TEMPLATES)}. "
            "Leave it out to use the model's own template, or give chat_template, which is Jinja or a file of it.",
            "chat_format",
        )
    return TEMPLATES[chat_format]
