"""Talk to `llamasrv serve` with the openai package: a streamed answer, then a typed one."""

import sys

from openai import OpenAI
from pydantic import BaseModel, Field


class City(BaseModel):
    name: str = Field(max_length=20)
    is_capital: bool


client = OpenAI(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1", api_key="none")
model = client.models.list().data[0].id

stream = client.chat.completions.create(
    model=model, messages=[{"role": "user", "content": "Why is the sky blue?"}], max_tokens=48, stream=True
)
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()

reply = client.chat.completions.parse(
    model=model, messages=[{"role": "user", "content": "Describe Oslo as JSON."}], response_format=City, temperature=0
)
print(repr(reply.choices[0].message.parsed))
