"""A vocabulary in the forms that grammars need."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property

import llguidance
import numpy as np
from numpy.typing import NDArray

from llamasrv import native
from llamasrv.errors import RequestError


class TokenTable:
    """The bytes of every token. A grammar's text never matches one of the `markers`, only a reference to its id does.

    `encode` tokenizes text that continues other text, and yields no marker.
    """

    def __init__(self, vocab: native.Vocab, markers: Collection[int], encode: Callable[[str], list[int]]) -> None:
        if not vocab.eog:
            raise RequestError("This model has no end-of-generation token, so no grammar can end its reply")
        self.vocab = vocab
        self.eog = frozenset(vocab.eog)
        self.markers = frozenset(markers) | self.eog
        self.pieces = [
            vocab.text(token).encode() if token in self.markers else vocab.piece(token) for token in range(vocab.size)
        ]
        self.byte_tokens = {
            piece[0]: token for token, piece in enumerate(self.pieces) if len(piece) == 1 and token not in self.markers
        }
        self._encode = encode
        self.tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(_Tokenizer(self.pieces, self.markers, min(self.eog), self._exact_encoder())),
            eos_token=sorted(self.eog),
        )

    @cached_property
    def first_bytes(self) -> NDArray[np.uint8]:
        return np.frombuffer(b"".join(piece[:1] or b"\0" for piece in self.pieces), np.uint8)

    @cached_property
    def hidden(self) -> NDArray[np.bool_]:
        """Which tokens are markers that do not end a reply."""
        return np.isin(np.arange(len(self.pieces)), list(self.markers - self.eog))

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        return np.fromiter(map(len, self.pieces), np.int32)

    def _exact_encoder(self) -> Callable[[str], list[int]]:
        # It must not refer to the table: the collector cannot see a cycle that passes through llguidance.
        pieces, byte_tokens, encode = self.pieces, self.byte_tokens, self._encode

        def exact(text: str) -> list[int]:
            tokens, data = encode(text), text.encode()
            if b"".join(pieces[token] for token in tokens) == data:
                return tokens
            # The tokenizer changed the text, as SentencePiece turns "▁" into a space.
            return [byte_tokens[byte] for byte in data if byte in byte_tokens]

        return exact


class _Tokenizer:
    """What llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, pieces: list[bytes], special: Collection[int], eos: int, encode: Callable[[str], list[int]]):
        # llguidance knows a special token by a leading 0xFF, a byte that no UTF-8 text has. The plain one must go.
        self.tokens = [b"" if piece.startswith(b"\xff") else piece for piece in pieces]
        self.special_token_ids = list(special)
        self.eos_token_id = eos
        self._encode = encode

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode())
