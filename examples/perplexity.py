"""Prints the perplexity of each paragraph of a text. Usage: perplexity.py [MODEL] < text.txt"""

import math
import sys

from llamasrv import LLM
from llamasrv.models import DEFAULT_MODEL

paragraphs = [paragraph.strip() for paragraph in sys.stdin.read().split("\n\n") if paragraph.strip()]
with LLM(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL) as llm:
    # An empty prompt is the start of a text.
    for paragraph, score in zip(paragraphs, llm.score("", paragraphs), strict=True):
        print(f"{math.exp(-score.logprob / max(1, len(score.logprobs))):8.1f}  {paragraph[:60]!r}")
