"""A vocabulary in the forms that grammars need."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection
from functools import cache, cached_property

import llguidance
import numpy as np
from numpy.typing import NDArray

from llamasrv import native
from llamasrv.errors import RequestError


class TokenTable:
    """The bytes of every token, and an llguidance tokenizer over them.

    The special tokens in `markers` never match a grammar's text, only a reference to their id. `encode` must tokenize
    text as a continuation of other text, and never produce a marker.
    """

    def __init__(self, vocab: native.Vocab, markers: Collection[int], encode: Callable[[str], list[int]]) -> None:
        if not vocab.eog:
            raise RequestError("This model has no end-of-generation token, so no grammar can end its reply")
        self.vocab = vocab
        self.eog = frozenset(vocab.eog)
        self.markers = frozenset(markers) | self.eog
        self.pieces = vocab.all_pieces()
        for token in self.markers:
            self.pieces[token] = vocab.text(token).encode()
        self.byte_tokens = {
            piece[0]: token for token, piece in enumerate(self.pieces) if len(piece) == 1 and token not in self.markers
        }
        self._encode = encode
        self._by_piece = sorted(set(range(vocab.size)) - self.markers, key=self.pieces.__getitem__)
        self.encode = self._exact_encoder()
        self.escape = vocab.size
        """A special token beyond the vocabulary, which a grammar can refer to and the model cannot write."""
        wrapped = _Tokenizer([*self.pieces, b"<escape>"], [*self.markers, self.escape], min(self.eog), self.encode)
        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(wrapped), eos_token=sorted(self.eog))

    def extensions(self, prefix: bytes) -> list[int]:
        """Return the ordinary tokens that start with `prefix` and are longer."""
        start = bisect_right(self._by_piece, prefix, key=self.pieces.__getitem__)
        return self._by_piece[start : bisect_left(self._by_piece, prefix + b"\xff", key=self.pieces.__getitem__)]

    @cached_property
    def has_quote_or_comma(self) -> NDArray[np.bool_]:
        return np.fromiter((b'"' in piece or b"," in piece for piece in self.pieces), np.bool_)

    def _exact_encoder(self) -> Callable[[str], list[int]]:
        """Return an encoder whose tokens always decode to exactly the given text."""
        # It must not refer to the table: the garbage collector cannot see a cycle that passes through llguidance.
        pieces, byte_tokens, encode = self.pieces, self.byte_tokens, self._encode

        def exact(text: str) -> list[int]:
            tokens, data = encode(text), text.encode()
            if b"".join(pieces[token] for token in tokens) == data:
                return tokens
            # The tokenizer changed the text, as SentencePiece turns "▁" into a space.
            return [byte_tokens[byte] for byte in data if byte in byte_tokens]

        return exact


@cache
def byte_tokenizer() -> llguidance.LLTokenizer:
    """Return a tokenizer whose ids are bytes. Unlike llguidance's own, it lets a matcher report forced bytes."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"<end>"]
    wrapper = llguidance.TokenizerWrapper(_Tokenizer(pieces, [256], 256, lambda text: list(text.encode())))
    return llguidance.LLTokenizer(wrapper, slices=[])


class _Tokenizer:
    """The tokenizer interface that llguidance expects."""

    bos_token_id = None

    def __init__(self, pieces: list[bytes], special: Collection[int], eos: int, encode: Callable[[str], list[int]]):
        # llguidance marks special tokens with a leading 0xFF, which no UTF-8 text has, so blank that byte's token.
        self.tokens = [b"" if piece.startswith(b"\xff") else piece for piece in pieces]
        self.special_token_ids = list(special)
        self.eos_token_id = eos
        self._encode = encode

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode())
