"""An interactive chat in which each turn computes only its new tokens. Usage: low_level_chat.py [CHATML_MODEL]"""

import codecs
import sys

from llamasrv import native
from llamasrv.models import DEFAULT_MODEL, resolve

path = resolve(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL)

with native.Model(path) as model, model.context() as context:
    vocab, slot = model.vocab, context.slot()

    def special(text: str) -> list[int]:
        return vocab.encode(text, add_special=False, parse_special=True)

    print("Type a message; Ctrl-D leaves.", flush=True)
    closing: list[int] = []
    for line in sys.stdin:
        question = vocab.encode(line.strip(), add_special=False)  # The user's text never becomes a special token.
        tokens = closing + special("<|im_start|>user\n") + question + special("<|im_end|>\n<|im_start|>assistant\n")
        sampler = native.Sampler(vocab, temperature=0.3)
        characters = codecs.getincrementaldecoder("utf-8")(errors="replace")  # A character may span tokens.
        for _ in range(200):
            token = sampler.sample(slot.eval(tokens))
            if token in vocab.eog:
                tokens = []
                break
            tokens = [token]
            print(characters.decode(vocab.piece(token)), end="", flush=True)
        closing = tokens + special("<|im_end|>\n")
        print(f"\n[{len(slot)} tokens in the cache]", flush=True)
