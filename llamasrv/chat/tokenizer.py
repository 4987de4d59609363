"""Tokenizes prompts so that only the markers a template wrote become control tokens.

Before rendering, `shield` puts a break after every character of the caller's text that could open a marker. No
marker can then begin in that text, whatever the template trims, joins or replaces. `encode` finds the markers that
are whole, takes the breaks out again, and tokenizes the rest as text.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from llamasrv import native
from llamasrv.errors import RequestError

MAX_DEPTH = 100

# A lone surrogate: text that has one is not Unicode and is refused, so no caller can forge a break.
_BREAK = "\udb7d"
_ESCAPED_BREAK = ascii(_BREAK)[1:-1]
_SURROGATE = re.compile("[\ud800-\udfff]")
_HTML_TAG = re.compile(r"</?[a-z0-9]+>")
# llama.cpp's search for markers is quadratic in their number, so a long chat goes to it in runs.
_MARKERS_PER_RUN = 64
# Merges with nothing, so it takes the space that SentencePiece puts before a text.
_SENTINEL = "\x02"


class PromptTokenizer:
    """A vocabulary, and which of its tokens give a prompt its structure."""

    def __init__(self, vocab: native.Vocab, template: str) -> None:
        self._vocab = vocab
        self.markers = {
            text: token for text, token in vocab.markers.items() if self._is_structural(text, token, template)
        }
        self._marker_tokens = frozenset(self.markers.values())
        self._lengths = sorted({len(text) for text in self.markers}, reverse=True)
        self._heads = _any_of({text[:2] for text in self.markers})
        self._openers = {text[0] for text in self.markers if not text[0].isalnum() and not text[0].isspace()}
        # A break after each such first character would hide ordinary words and spaces from the template.
        self._wordlike = [text for text in self.markers if text[0] not in self._openers]
        adds_space = b"".join(map(vocab.piece, vocab.encode("a", add_special=False))).startswith(b" ")
        self._lead = vocab.encode(_SENTINEL, add_special=False) if adds_space else []

    def shield(self, value: Any, param: str, depth: int = 0) -> Any:
        """A copy of JSON-like `value` in which no string holds, or can help to form, a marker."""
        if isinstance(value, str):
            return self._shield_text(value, param)
        if depth > MAX_DEPTH:
            raise RequestError(f"{param} is nested more than {MAX_DEPTH} levels deep", param)
        if isinstance(value, Mapping):
            return {self._shield_key(key, param): self.shield(item, param, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.shield(item, param, depth + 1) for item in value]
        return value

    def encode(self, prompt: str) -> list[int]:
        """The tokens of a prompt rendered from shielded values, with one BOS if the model wants one."""
        return self._with_one_bos(self.encode_fragment(prompt))

    def encode_fragment(self, prompt: str) -> list[int]:
        """As `encode`, for what follows an image."""
        # A template that prints a dict, or JSON in ASCII, has escaped the breaks.
        prompt = prompt.replace(_ESCAPED_BREAK, _BREAK)
        tokens: list[int] = []
        run: list[str] = []
        for before, gap, after in self._gaps(prompt):
            text = gap.replace(_BREAK, "")
            quotes_marker = len(text) != len(gap) and any(self._find(text))
            if not quotes_marker and len(run) < _MARKERS_PER_RUN:
                run.append(before + text)
                continue
            tokens += self._vocab.encode("".join(run) + before, add_special=False, parse_special=True)
            run.clear()
            if self._has(before, native.raw.LLAMA_TOKEN_ATTR_RSTRIP):
                text = text.lstrip(" \t\n\r\f\v")
            if self._has(after, native.raw.LLAMA_TOKEN_ATTR_LSTRIP):
                text = text.rstrip(" \t\n\r\f\v")
            tokens += self.encode_text(text, continues=bool(tokens) and not self._adds_space_after(before))
        return tokens + self._vocab.encode("".join(run), add_special=False, parse_special=True)

    def encode_text(self, text: str, *, continues: bool = True) -> list[int]:
        """The tokens of `text` with no marker among them. Text that `continues` other text gets no space before it."""
        tokens = self._encode_plain(text, continues)
        if self._marker_tokens.isdisjoint(tokens):
            return tokens
        # llama.cpp matches user-defined tokens even when told not to parse, so it never sees one whole.
        cuts = [0, *(start + 1 for start, _ in self._find(text)), len(text)]
        parts = (self._encode_plain(text[start:end], continues or start > 0) for start, end in pairwise(cuts))
        return [token for part in parts for token in part]

    def split(self, text: str) -> list[str | int]:
        """Our own `text` as marker tokens and the strings between them."""
        parts: list[str | int] = []
        for before, gap, _ in self._gaps(text):
            parts += [self.markers[before]] if before else []
            parts += [gap] if gap else []
        return parts

    def encode_marked(self, text: str) -> list[int]:
        """The tokens of our own `text`, markers included, in the middle of a reply."""
        parts = ([part] if isinstance(part, int) else self.encode_text(part) for part in self.split(text))
        return [token for part in parts for token in part]

    def _is_structural(self, text: str, token: int, template: str) -> bool:
        if not self._vocab.attributes(token) & native.raw.LLAMA_TOKEN_ATTR_USER_DEFINED:
            return bool(text)
        # Other user-defined tokens are ordinary vocabulary: runs of spaces, words, HTML tags.
        bracketed = len(text) > 2 and text[0] in "<[]〈" and text[-1] in ">[]〉"
        return bracketed and (text in template or not _HTML_TAG.fullmatch(text))

    def _adds_space_after(self, marker: str) -> bool:
        if not self._lead:
            return False
        tokens = self._vocab.encode(marker + "a", add_special=False, parse_special=True)
        return b"".join(map(self._vocab.piece, tokens[1:])).startswith(b" ")

    def _has(self, marker: str, attribute: int) -> bool:
        return bool(marker and self._vocab.attributes(self.markers[marker]) & attribute)

    def _encode_plain(self, text: str, continues: bool) -> list[int]:
        if continues and self._lead:
            return self._vocab.encode(_SENTINEL + text, add_special=False, parse_special=False)[len(self._lead) :]
        return self._vocab.encode(text, add_special=False, parse_special=False)

    def _shield_text(self, text: str, param: str) -> str:
        if not text.isascii() and (found := _SURROGATE.search(text)):
            raise RequestError(f"{param} holds the lone surrogate {found[0]!a}, which is not Unicode text", param)
        for whole in (_ESCAPED_BREAK, *self._wordlike):
            text = text.replace(whole, whole[0] + _BREAK + whole[1:])
        for opener in self._openers:
            text = text.replace(opener, opener + _BREAK)
        return text

    def _shield_key(self, key: Any, param: str) -> Any:
        if not isinstance(key, str):
            return key
        key = self._shield_text(key, param)
        # Some templates turn keys into tags.
        return key[:1] + _BREAK + key[1:] if self._marker_at(f"<{key}>", 0) else key

    def _marker_at(self, text: str, start: int) -> str:
        for length in self._lengths:
            candidate = text[start : start + length]
            if candidate in self.markers and not text.startswith(_BREAK, start + len(candidate)):
                return candidate
        return ""

    def _find(self, text: str) -> Iterator[tuple[int, str]]:
        """Every marker in `text` with its position, overlapping ones too."""
        position = 0
        while head := self._heads.search(text, position):
            position = head.start() + 1
            if marker := self._marker_at(text, head.start()):
                yield head.start(), marker

    def _gaps(self, text: str) -> Iterator[tuple[str, str, str]]:
        """The stretches of `text` between markers, each with the marker before and after it."""
        before, position = "", 0
        for start, marker in self._find(text):
            if start >= position:
                yield before, text[position:start], marker
                before, position = marker, start + len(marker)
        yield before, text[position:], ""

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        bos = self._vocab.bos
        if bos is None or not self._vocab.adds_bos:
            return tokens
        first = next((index for index, token in enumerate(tokens) if token != bos), len(tokens))
        return [bos, *tokens[first:]]


def _any_of(texts: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts))) or "(?!)")
