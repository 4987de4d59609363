"""Chat, stream, batch and typed output. Usage: high_level.py [MODEL]"""

import sys

from pydantic import BaseModel, Field

from llamasrv import LLM
from llamasrv.models import DEFAULT_MODEL


class City(BaseModel):
    name: str = Field(max_length=20)
    country: str = Field(max_length=20)


with LLM(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL) as llm:
    result = llm.chat("Why is the sky blue?", max_tokens=32, temperature=0)
    print(result.text, result.usage, f"{result.timings.tokens_per_second:.0f} tokens a second", sep="\n")

    for text in llm.stream("Write a haiku about rain.", max_tokens=32):
        print(text, end="", flush=True)
    print()

    questions = [f"What is the capital of {country}?" for country in ("France", "Japan", "Peru")]
    for answer in llm.batch(questions, max_tokens=12, temperature=0):
        print(answer)

    print(repr(llm.chat("Describe Oslo as JSON.", output=City, temperature=0).parsed))
