"""Tokenizes prompts so that only the markers a template wrote become special tokens.

A marker is the text of a special token, such as `<|im_end|>`. One that appears in a message must stay plain text.

Before rendering, `escape` inserts a break character after every character of the caller's text that could start a
marker. No marker can then begin in that text, whatever the template trims, joins or replaces. `encode` finds the
unbroken markers, removes the breaks, and tokenizes the rest as text.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from llamasrv import native
from llamasrv.errors import RequestError

MAX_DEPTH = 100

# A lone surrogate: those in a caller's text become U+FFFD, so no caller can forge a break.
_BREAK = "\udb7d"
_ESCAPED_BREAK = ascii(_BREAK)[1:-1]
_SURROGATE = re.compile("[\ud800-\udfff]")
_HTML_TAG = re.compile(r"</?[a-z0-9]+>")
# llama.cpp's search for markers is quadratic in their number, so a long chat is tokenized in several calls.
_MARKERS_PER_CALL = 64
# Prepended to a text and then dropped, to absorb SentencePiece's leading space. It merges with nothing.
_SENTINEL = "\x02"


class _EscapedKey(str):
    """A key that prints with its breaks, and that a template still finds under its own name."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and self.replace(_BREAK, "") == other.replace(_BREAK, "")

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.replace(_BREAK, ""))


class PromptTokenizer:
    """Tokenizes rendered prompts. `markers` maps the text of each structural special token to its id."""

    def __init__(self, vocab: native.Vocab, template: str) -> None:
        self._vocab = vocab
        self.markers = {
            text: token for text, token in vocab.markers.items() if self._is_structural(text, token, template)
        }
        self._marker_tokens = frozenset(self.markers.values())
        self._marker_lengths = sorted({len(text) for text in self.markers}, reverse=True)
        self._marker_starts = re.compile("|".join(sorted({re.escape(text[:2]) for text in self.markers})) or "(?!)")
        self._opening_chars = {text[0] for text in self.markers if not text[0].isalnum() and not text[0].isspace()}
        # A break after each such first character would hide ordinary words and spaces from the template.
        self._wordlike_markers = [text for text in self.markers if text[0] not in self._opening_chars]
        adds_space = b"".join(map(vocab.piece, vocab.encode("a", add_special=False))).startswith(b" ")
        self._sentinel_tokens = vocab.encode(_SENTINEL, add_special=False) if adds_space else []

    def escape(self, value: Any, param: str, depth: int = 0) -> Any:
        """Return a copy of the JSON-like `value` in which no string contains, or can help to form, a marker."""
        if isinstance(value, str):
            return self._escape_text(value)
        if depth > MAX_DEPTH:
            raise RequestError(f"{param} is nested more than {MAX_DEPTH} levels deep", param)
        if isinstance(value, Mapping):
            return {self._escape_key(key): self.escape(item, param, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, param, depth + 1) for item in value]
        return value

    def encode(self, prompt: str) -> list[int]:
        """Tokenize a prompt rendered from escaped values, with exactly one BOS if the model adds one."""
        tokens, bos = self.encode_fragment(prompt), self._vocab.bos
        if bos is None or not self._vocab.adds_bos:
            return tokens
        first = next((index for index, token in enumerate(tokens) if token != bos), len(tokens))
        return [bos, *tokens[first:]]

    def encode_fragment(self, prompt: str) -> list[int]:
        """Like `encode`, but without adding a BOS, as for the text that follows an image."""
        # A template that prints a dict, or JSON in ASCII, has escaped the breaks.
        prompt = prompt.replace(_ESCAPED_BREAK, _BREAK)
        tokens: list[int] = []
        pending: list[str] = []
        for before, segment, after in self._segments(prompt):
            text = segment.replace(_BREAK, "")
            quotes_marker = len(text) != len(segment) and any(self._find_markers(text))
            if not quotes_marker and len(pending) < _MARKERS_PER_CALL:
                pending.append(before + text)
                continue
            # Flush what is pending, and tokenize this segment alone, stripping spaces as llama.cpp would.
            tokens += self._vocab.encode("".join(pending) + before, add_special=False, parse_special=True)
            pending.clear()
            if self._has_attribute(before, native.raw.LLAMA_TOKEN_ATTR_RSTRIP):
                text = text.lstrip(" \t\n\r\f\v")
            if self._has_attribute(after, native.raw.LLAMA_TOKEN_ATTR_LSTRIP):
                text = text.rstrip(" \t\n\r\f\v")
            tokens += self.encode_text(text, continues=bool(tokens) and not self._adds_space_after(before))
        return tokens + self._vocab.encode("".join(pending), add_special=False, parse_special=True)

    def encode_text(self, text: str, *, continues: bool = True) -> list[int]:
        """Tokenize `text` without producing any marker. Text that `continues` other text gets no leading space."""
        tokens = self._encode_plain(text, continues)
        if self._marker_tokens.isdisjoint(tokens):
            return tokens
        # llama.cpp matches user-defined tokens even with parse_special off, so cut the text inside each marker.
        cuts = [0, *(start + 1 for start, _ in self._find_markers(text)), len(text)]
        parts = (self._encode_plain(text[start:end], continues or start > 0) for start, end in pairwise(cuts))
        return [token for part in parts for token in part]

    def split(self, text: str) -> list[str | int]:
        """Split trusted `text` into marker tokens and the strings between them."""
        parts: list[str | int] = []
        for before, segment, _ in self._segments(text):
            if before:
                parts.append(self.markers[before])
            if segment:
                parts.append(segment)
        return parts

    def encode_with_markers(self, text: str) -> list[int]:
        """Tokenize trusted `text`, markers included, as it would appear in the middle of a reply."""
        parts = ([part] if isinstance(part, int) else self.encode_text(part) for part in self.split(text))
        return [token for part in parts for token in part]

    def _is_structural(self, text: str, token: int, template: str) -> bool:
        """Whether a special token structures a prompt, and so must not come from a message."""
        if not self._vocab.attributes(token) & native.raw.LLAMA_TOKEN_ATTR_USER_DEFINED:
            return bool(text)
        # Other user-defined tokens are ordinary vocabulary: runs of spaces, words, HTML tags.
        bracketed = len(text) > 2 and text[0] in "<[]〈" and text[-1] in ">[]〉"
        return bracketed and (text in template or not _HTML_TAG.fullmatch(text))

    def _adds_space_after(self, marker: str) -> bool:
        if not self._sentinel_tokens:
            return False
        tokens = self._vocab.encode(marker + "a", add_special=False, parse_special=True)
        return b"".join(map(self._vocab.piece, tokens[1:])).startswith(b" ")

    def _has_attribute(self, marker: str, attribute: int) -> bool:
        return bool(marker and self._vocab.attributes(self.markers[marker]) & attribute)

    def _encode_plain(self, text: str, continues: bool) -> list[int]:
        if continues and self._sentinel_tokens:
            return self._vocab.encode(_SENTINEL + text, add_special=False, parse_special=False)[
                len(self._sentinel_tokens) :
            ]
        return self._vocab.encode(text, add_special=False, parse_special=False)

    def _escape_text(self, text: str) -> str:
        if not text.isascii():
            text = _SURROGATE.sub("\ufffd", text)
        for whole in (_ESCAPED_BREAK, *self._wordlike_markers):
            text = text.replace(whole, whole[0] + _BREAK + whole[1:])
        for opener in self._opening_chars:
            text = text.replace(opener, opener + _BREAK)
        return text

    def _escape_key(self, key: Any) -> Any:
        if not isinstance(key, str):
            return key
        key = self._escape_text(key)
        # Some templates turn keys into tags.
        key = key[:1] + _BREAK + key[1:] if self._marker_at(f"<{key}>", 0) else key
        return _EscapedKey(key) if _BREAK in key else key

    def _marker_at(self, text: str, start: int) -> str:
        """Return the longest unescaped marker that begins at `start`, or ""."""
        for length in self._marker_lengths:
            candidate = text[start : start + length]
            if candidate in self.markers and not text.startswith(_BREAK, start + len(candidate)):
                return candidate
        return ""

    def _find_markers(self, text: str) -> Iterator[tuple[int, str]]:
        """Yield the position and text of every marker in `text`, including overlapping ones."""
        position = 0
        while match := self._marker_starts.search(text, position):
            position = match.start() + 1
            if marker := self._marker_at(text, match.start()):
                yield match.start(), marker

    def _segments(self, text: str) -> Iterator[tuple[str, str, str]]:
        """Yield (previous marker, text, next marker) for each stretch of text between markers."""
        before, position = "", 0
        for start, marker in self._find_markers(text):
            if start >= position:
                yield before, text[position:start], marker
                before, position = marker, start + len(marker)
        yield before, text[position:], ""
