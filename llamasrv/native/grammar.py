"""llama.cpp's GBNF sampler, which throws or aborts when it accepts a token that it would have forbidden."""

from __future__ import annotations

import codecs
import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamasrv.errors import RequestError
from llamasrv.native import raw
from llamasrv.native.runtime import logs
from llamasrv.native.runtime.handles import Owner
from llamasrv.native.sampler import CANDIDATE
from llamasrv.native.vocab import Vocab


class Grammar(Owner):
    """A parser state in a grammar. It is not public: the text must first pass `llamasrv.constraints.gbnf_check`."""

    def __init__(self, vocab: Vocab, address: int, partial_character: bytes = b"") -> None:
        super().__init__(address, raw.llama_sampler_free, vocab)
        self._vocab = vocab
        self._partial_character = partial_character

    @classmethod
    def parse(cls, vocab: Vocab, text: str) -> Grammar:
        """Compile GBNF, and return the state at the start of the rule `root`."""
        with logs.captured_errors() as errors:
            address = raw.llama_sampler_init_grammar(vocab._handle, text.encode(), b"root")
        if not address:
            raise RequestError(f"llama.cpp refuses the grammar: {logs.reason(errors)}", "grammar")
        return cls(vocab, address)

    def copy(self) -> Grammar:
        return Grammar(self._vocab, raw.llama_sampler_clone(self._handle), self._partial_character)

    def permits(self, tokens: NDArray[np.integer[Any]]) -> NDArray[np.bool_]:
        """Return a mask of the `tokens` that may come next."""
        if tokens.size:
            self._vocab.check((tokens.min(), tokens.max()))
        candidates = np.zeros(tokens.size, CANDIDATE)
        candidates["id"] = tokens
        first = candidates.ctypes.data_as(ctypes.POINTER(raw.llama_token_data))
        raw.llama_sampler_apply(self._handle, raw.llama_token_data_array(first, tokens.size, -1, False))
        return np.asarray(np.isfinite(candidates["logit"]))

    def accept(self, token: int) -> bool:
        """Advance past `token`. Returns False, and changes nothing, if it may not come next."""
        if not self.permits(np.array([token]))[0]:
            return False
        data = self._partial_character + self._vocab.piece(token)
        try:
            # llama.cpp permits some overlong encodings of a character, and then throws on them.
            _, whole = codecs.utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:
            return False
        self._partial_character = data[whole:]
        raw.llama_sampler_accept(self._handle, token)
        return True
