"""llama.cpp's own grammar sampler, to compare languages with. It loops for ever on some left recursion."""

import ctypes
import graphlib

import numpy as np

from llamasrv.constraints.gbnf_syntax import ParsedGbnf, Repeat
from llamasrv.native import raw
from llamasrv.native.sampling.sampler import CANDIDATE


def is_left_recursive(text, vocab):
    rules = ParsedGbnf(text, vocab).rules
    nullable = set()

    def is_nullable(symbol):
        return not symbol.min or is_nullable(symbol.item) if isinstance(symbol, Repeat) else symbol in nullable

    for _ in rules:
        nullable |= {name for name in rules if any(all(map(is_nullable, symbols)) for symbols in rules[name])}
    starts = {name: set() for name in rules}
    for name, alternatives in rules.items():
        for symbols in alternatives:
            if any(isinstance(part, Repeat) and part.max is None and part.item in nullable for part in symbols):
                return True
            for part in symbols:
                starts[name].add(part.item if isinstance(part, Repeat) else part)
                if not is_nullable(part):
                    break
    try:
        graphlib.TopologicalSorter(starts).prepare()
    except graphlib.CycleError:
        return True
    return False


class NativeGrammar:
    """Has `allowed`, as a constraint at the start of a reply does."""

    def __init__(self, text, vocab):
        self._eog = vocab.eog
        self._start = raw.llama_sampler_init_grammar(vocab, text.encode(), b"root")
        assert self._start, text

    def allowed(self, tokens):
        state, count = raw.llama_sampler_clone(self._start), 0
        for token in tokens:
            candidates = np.zeros(1, CANDIDATE)
            candidates["id"] = token
            first = candidates.ctypes.data_as(ctypes.POINTER(raw.llama_token_data))
            raw.llama_sampler_apply(state, raw.llama_token_data_array(first, 1, -1, False))
            if not np.isfinite(candidates["logit"][0]):
                break
            count += 1
            if token not in self._eog:
                raw.llama_sampler_accept(state, token)
        raw.llama_sampler_free(state)
        return count
