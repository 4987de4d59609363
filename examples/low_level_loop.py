"""A decoding loop on the low-level API. Usage: low_level_loop.py [MODEL]"""

import sys

from llamasrv import native
from llamasrv.models import DEFAULT_MODEL, resolve

path = resolve(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL)

with native.Model(path) as model, model.context() as context:
    slot, sampler = context.slot(), native.Sampler(model.vocab, temperature=0)
    tokens = model.vocab.encode("The capital of France is")
    for _ in range(16):
        logits = slot.eval(tokens)  # A NumPy row: change it as you like before sampling.
        tokens = [sampler.sample(logits)]
        if tokens[0] in model.vocab.eog:
            break
    print(model.vocab.decode(slot.tokens + tokens))
