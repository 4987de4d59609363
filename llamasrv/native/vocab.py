"""Text to tokens and back."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any, NamedTuple

from llamasrv._options import INT32_MAX
from llamasrv.errors import RequestError
from llamasrv.native import raw
from llamasrv.native.runtime.handles import Owner
from llamasrv.native.runtime.stack import with_stack_for

_MARKER = raw.LLAMA_TOKEN_ATTR_CONTROL | raw.LLAMA_TOKEN_ATTR_USER_DEFINED | raw.LLAMA_TOKEN_ATTR_UNKNOWN


def _token_or_none(token: int) -> int | None:
    return None if token == raw.LLAMA_TOKEN_NULL else token


class InfillTokens(NamedTuple):
    """The markers of a fill-in-the-middle prompt. Those that a vocabulary lacks are None."""

    prefix: int | None
    suffix: int | None
    middle: int | None
    repository: int | None
    file: int | None


class Vocab(Owner):
    """A model's tokenizer, from `Model.vocab`. Safe to use from any thread."""

    def __init__(self, model: Owner) -> None:
        super().__init__(raw.llama_model_get_vocab(model._handle), lambda _: None, model)
        handle = self._handle
        self.size = raw.llama_vocab_n_tokens(handle)
        self.bos = _token_or_none(raw.llama_vocab_bos(handle))
        self.eos = _token_or_none(raw.llama_vocab_eos(handle))
        self.sep = _token_or_none(raw.llama_vocab_sep(handle))
        self.adds_bos = raw.llama_vocab_get_add_bos(handle)
        self.adds_eos = raw.llama_vocab_get_add_eos(handle)
        self._type = raw.llama_vocab_type(handle)
        self._pieces: dict[int, bytes] = {}
        count = ctypes.c_int32()
        suppressed = raw.llama_vocab_get_suppress_tokens(handle, count)
        self._suppressed: list[int] = suppressed[: count.value] if count.value else []

    @cached_property
    def eog(self) -> frozenset[int]:
        """Every token that ends a generation."""
        handle = self._handle
        return frozenset(token for token in range(self.size) if raw.llama_vocab_is_eog(handle, token))

    @cached_property
    def markers(self) -> dict[str, int]:
        """The control and user-defined tokens, by their text."""
        handle = self._handle
        return {self.text(t): t for t in range(self.size) if raw.llama_vocab_get_attr(handle, t) & _MARKER}

    @property
    def infill_tokens(self) -> InfillTokens:
        functions = (getattr(raw, f"llama_vocab_fim_{name}") for name in ("pre", "suf", "mid", "rep", "sep"))
        return InfillTokens(*(_token_or_none(function(self._handle)) for function in functions))

    def build_tables(self) -> None:
        """Scan for the special tokens now, which would otherwise delay the first request."""
        _cached = self.eog, self._hidden

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """Tokenize `text`.

        `add_special` adds BOS and EOS if the model wants them; `parse_special` reads `<|im_end|>` as its token.
        """
        if not isinstance(text, str):
            raise RequestError(f"Expected text to tokenize, not {type(text).__name__}.")
        self._require_tokenizer()
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The text holds half of a surrogate pair at character {error.start}.") from None
        if len(data) > INT32_MAX // 4:
            raise RequestError(f"Cannot tokenize {len(data)} bytes at once.")
        tokenize = partial(self._tokenize, data, add_special, parse_special)
        return with_stack_for(text, tokenize) if self._type == raw.LLAMA_VOCAB_TYPE_BPE else tokenize()

    def _tokenize(self, data: bytes, add_special: bool, parse_special: bool) -> list[int]:
        size = len(data) + 4
        while True:
            tokens = (ctypes.c_int32 * size)()
            count = raw.llama_tokenize(self._handle, data, len(data), tokens, size, add_special, parse_special)
            if count >= 0:
                return tokens[:count]
            size = -count

    def decode(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """Detokenize. With `special`, control tokens are included in the text."""
        tokens = self.check(tokens)
        text = b"".join([self.piece(token, special=special) for token in tokens]).decode(errors="replace")
        # llama_detokenize would also "clean up" the spaces before punctuation, which loses text.
        return text.removeprefix(" ") if self._adds_space else text

    def piece(self, token: int, *, special: bool = True) -> bytes:
        """The bytes of one token, which may be part of a character."""
        if not special and token in self._hidden:
            return b""
        if (known := self._pieces.get(token)) is not None:
            return known
        self._check_one(token)
        size = 64
        while True:
            buffer = ctypes.create_string_buffer(size)
            length = raw.llama_token_to_piece(self._handle, token, buffer, size, 0, True)
            if length >= 0:
                return self._pieces.setdefault(token, buffer.raw[:length])
            size = -length

    def all_pieces(self) -> list[bytes]:
        """Return `piece` of every token, several times as fast as one by one."""
        self._require_tokenizer()
        size, handle, to_piece = 64, self._handle._as_parameter_, raw.llama_token_to_piece
        buffer: Any = ctypes.create_string_buffer(size)
        lengths = ((token, to_piece(handle, token, buffer, size, 0, True)) for token in range(self.size))
        return [buffer[:length] if length >= 0 else self.piece(token) for token, length in lengths]

    def text(self, token: int) -> str:
        """The token as the vocabulary spells it."""
        self._check_one(token)
        return str(raw.llama_vocab_get_text(self._handle, token), errors="replace")

    def attributes(self, token: int) -> int:
        """The token's `raw.LLAMA_TOKEN_ATTR_*` bits."""
        self._check_one(token)
        return raw.llama_vocab_get_attr(self._handle, token)

    def check(self, tokens: Iterable[int]) -> list[int]:
        """Return `tokens` as a list of plain integers. Raises if any is not in the vocabulary."""
        try:
            ids = list(map(operator.index, tokens))
        except TypeError:
            raise RequestError("Tokens must be a sequence of integers.") from None
        if ids and (min(ids) < 0 or max(ids) >= self.size):
            self._check_one(next(token for token in ids if not 0 <= token < self.size))
        return ids

    @cached_property
    def _hidden(self) -> frozenset[int]:
        """The tokens that llama.cpp gives no text unless asked for special ones."""
        special = raw.LLAMA_TOKEN_ATTR_CONTROL | raw.LLAMA_TOKEN_ATTR_UNKNOWN
        return frozenset(token for token in self.markers.values() if self.attributes(token) & special)

    @cached_property
    def _adds_space(self) -> bool:
        tokens = self.encode("a", add_special=False)
        return bool(tokens) and self.piece(tokens[0]).startswith(b" ")

    def _check_one(self, token: int) -> None:
        self._require_tokenizer()
        if not 0 <= token < self.size:
            raise RequestError(f"Token {token} is outside the vocabulary, which has ids 0 to {self.size - 1}.")

    def _require_tokenizer(self) -> None:
        if self._type == raw.LLAMA_VOCAB_TYPE_NONE:
            raise RequestError("This model has no tokenizer.")
