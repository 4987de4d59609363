"""Labels each line of a file by the likeliest of some labels. Usage: classify_file.py [MODEL] < reviews.txt"""

import math
import sys

from llamasrv import LLM
from llamasrv.models import DEFAULT_MODEL

LABELS = ["positive", "negative"]
SHOTS = """Review: I love it, and use it every day.
Sentiment: positive

Review: It broke within a week. A waste of money.
Sentiment: negative

"""

lines = [line.strip() for line in sys.stdin if line.strip()]
with LLM(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL) as llm:
    # The examples are computed once for the whole file, and each line once for all its labels.
    scored = llm.score([f"{SHOTS}Review: {line}\nSentiment:" for line in lines], [f" {label}" for label in LABELS])

for line, scores in zip(lines, scored, strict=True):
    likelihoods = [math.exp(score.logprob) for score in scores]
    best = likelihoods.index(max(likelihoods))
    print(f"{LABELS[best]} ({likelihoods[best] / sum(likelihoods):.0%}): {line}")
