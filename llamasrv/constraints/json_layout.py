"""JSON in the model's own layout, with jump-forward decoding.

A model that may not write its usual whitespace loses track of the document. So the grammar allows whitespace between
any two JSON tokens, which leaves it almost nothing to force. The fixed text comes from a second, compact grammar
instead, and is laid out as the model has laid out the reply so far.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from llamasrv.constraints.base import Constraint
from llamasrv.constraints.token_table import TokenTable

_QUOTE, _BACKSLASH, _COLON, _COMMA = b'"\\:,'
_WHITESPACE, _OPENING, _CLOSING = b" \t\n", b"{[", b"}]"
# How far back from the end of forced text a longer token is looked for, and how many are tested one by one.
_MAX_TAIL_BYTES = 16
_MAX_EXTENSIONS = 256
_MAX_FORCED_BYTES = 4096


@dataclass
class Layout:
    """Follows JSON text, and predicts the whitespace between its tokens from the whitespace so far."""

    # The brackets that are open, and the whitespace after each one that has a member yet.
    brackets: bytes = b""
    indents: tuple[bytes, ...] = ()
    # The whitespace last seen after each path of brackets, a colon, and a comma within a line.
    seen: dict[bytes, bytes] = field(default_factory=dict)
    # The last byte that is not whitespace, and the whitespace since.
    previous: int = 0
    space: bytes = b""
    in_string: bool = False
    is_escaped: bool = False

    def copy(self) -> Layout:
        return replace(self, seen=dict(self.seen))

    def feed(self, text: bytes) -> bytes:
        """Advance past `text`, and return it without the whitespace outside strings."""
        compact = bytearray()
        for byte in text:
            if self.in_string:
                self.in_string = self.is_escaped or byte != _QUOTE
                self.is_escaped = not self.is_escaped and byte == _BACKSLASH
            elif byte in _WHITESPACE:
                self.space += bytes([byte])
                continue
            else:
                self._advance(byte)
            compact.append(byte)
        return bytes(compact)

    def format(self, compact: bytes) -> bytes:
        """Return the compact text that comes next with its whitespace, up to the first that cannot be predicted."""
        ahead, text = self.copy(), bytearray()
        for byte in compact:
            space = b"" if ahead.in_string else ahead.space_before(byte)
            if space is None:
                break
            # Where the model has begun other whitespace than was predicted, it gets to finish that too.
            if not space.startswith(ahead.space):
                break
            part = space.removeprefix(ahead.space) + bytes([byte])
            ahead.feed(part)
            text += part
        return bytes(text)

    def _advance(self, byte: int) -> None:
        if self.previous in _OPENING:
            self.indents += (self.space,)
            if byte not in _CLOSING:
                self.seen[self.brackets] = self.space
        elif self.previous in (_COLON, _COMMA) and b"\n" not in self.space:
            self.seen[bytes([self.previous])] = self.space
        if byte in _OPENING:
            self.brackets += bytes([byte])
        elif byte in _CLOSING:
            self.brackets, self.indents = self.brackets[:-1], self.indents[:-1]
        self.previous, self.space, self.in_string = byte, b"", byte == _QUOTE

    def space_before(self, byte: int) -> bytes | None:
        """Return the whitespace that should precede `byte`, or None if the model has not shown it yet."""
        if self.previous in _OPENING:
            return b"" if byte in _CLOSING else self.seen.get(self.brackets)
        if not self.indents:
            return b""
        indent = self.indents[-1]
        is_indented = b"\n" in indent
        if byte in _CLOSING:
            outer = next((space for space in reversed(self.indents[:-1]) if b"\n" in space), b"\n")
            return outer if is_indented else indent
        if self.previous == _COLON:
            return self.seen.get(b":", b" " if is_indented else None)
        if self.previous == _COMMA:
            return indent if is_indented else self.seen.get(b",", self.seen.get(b":"))
        return b""


class JsonConstraint(Constraint):
    """Allows what `flexible` allows, and forces the text that is fixed in `compact`, a matcher over bytes."""

    def __init__(self, flexible: Constraint, compact: LLMatcher, table: TokenTable) -> None:
        self._flexible = flexible
        self._compact = compact
        self._table = table
        self._layout = Layout()

    def allowed(self, tokens: Sequence[int]) -> int:
        return self._flexible.allowed(tokens)

    def prepare(self) -> None:
        self._flexible.prepare()

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        self._flexible.mask(logits, keep)

    def accept(self, token: int) -> None:
        self._flexible.accept(token)
        self._compact.consume_tokens(list(self._layout.feed(self._table.pieces[token])))

    def forced(self) -> list[int]:
        text = self._layout.format(self._compact.compute_ff_bytes()[:_MAX_FORCED_BYTES])
        if not text:
            return []
        tokens = self._table.tokenizer.tokenize_bytes(text)
        # The model may end the text inside a longer token, as ` "` is inside ` "$`. That choice stays its own.
        tail = b""
        for index in range(len(tokens) - 1, -1, -1):
            tail = self._table.pieces[tokens[index]] + tail
            if self._can_extend(tokens[:index], tail):
                del tokens[index:]
            if len(tail) > _MAX_TAIL_BYTES:
                break
        return tokens[: self._flexible.allowed(tokens)]

    def finished(self) -> bool:
        return self._flexible.finished()

    def fork(self) -> JsonConstraint:
        other = JsonConstraint(self._flexible.fork(), self._compact.deep_copy(), self._table)
        other._layout = self._layout.copy()
        return other

    def byte_matcher_after(self, text: bytes) -> LLMatcher:
        """Return a matcher over bytes, without whitespace, for what may follow if `text` comes next."""
        matcher = self._compact.deep_copy()
        matcher.consume_tokens(list(self._layout.copy().feed(text)))
        return matcher

    def _can_extend(self, tokens: list[int], tail: bytes) -> bool:
        """Whether a token that starts with `tail`, and is longer, may follow `tokens`."""
        longer = self._table.extensions(tail)
        if len(longer) > _MAX_EXTENSIONS:
            return True
        return any(self._flexible.allowed([*tokens, token]) > len(tokens) for token in longer)
