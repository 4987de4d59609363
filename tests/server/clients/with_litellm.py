import sys

import litellm

HELLO = [{"role": "user", "content": "Hello"}]

for model, address in (("openai/any", f"{sys.argv[1]}/v1"), ("anthropic/any", sys.argv[1])):
    ask = {"model": model, "api_base": address, "api_key": "none", "max_tokens": 4, "temperature": 0}
    whole = litellm.completion(messages=HELLO, **ask)
    chunks = litellm.completion(messages=HELLO, stream=True, **ask)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (4, "length"), whole
    for stream in (False, True):
        try:
            litellm.completion(messages=[{"role": "user", "content": "word " * 3000}], stream=stream, **ask)
        except litellm.ContextWindowExceededError:
            continue
        raise AssertionError(f"{model} took a prompt that is too long.")
