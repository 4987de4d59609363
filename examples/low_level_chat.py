"""An interactive chat in which each turn computes only its new tokens. Usage: low_level_chat.py [MODEL]"""

import codecs
import sys

from llamasrv import ChatTemplate, native
from llamasrv.models import DEFAULT_MODEL, resolve

path = resolve(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL)

with native.Model(path) as model, model.context() as context:
    vocab, slot, template = model.vocab, context.slot(), ChatTemplate(model)
    messages = []
    print("Type a message; Ctrl-D leaves.", flush=True)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        prompt = template.encode(messages)
        pairs = enumerate(zip(slot.tokens, prompt[:-1], strict=False))
        slot.truncate(next((at for at, (old, new) in pairs if old != new), min(len(slot), len(prompt) - 1)))
        tokens, reply = prompt[len(slot) :], ""
        sampler = native.Sampler(vocab, temperature=0.3)
        characters = codecs.getincrementaldecoder("utf-8")(errors="replace")  # A character may span tokens.
        for _ in range(200):
            tokens = [sampler.sample(slot.eval(tokens))]
            if tokens[0] in vocab.eog:
                break
            reply += (text := characters.decode(vocab.piece(tokens[0])))
            print(text, end="", flush=True)
        messages.append({"role": "assistant", "content": reply})
        print(f"\n[{len(slot)} tokens in the cache]", flush=True)
