"""Keeps a key from coming twice in one JSON object. No grammar can, where the schema does not list the keys."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from llamasrv.constraints.base import Constraint
from llamasrv.constraints.guided import next_bytes
from llamasrv.constraints.json_layout import JsonConstraint
from llamasrv.constraints.token_table import TokenTable
from llamasrv.errors import DecodeError
from llamasrv.native.sampling.sampler import top_token_ids

_QUOTE, _BACKSLASH, _COMMA, _OPEN_OBJECT, _OPEN_ARRAY = b'"\\,{['


class _Place(NamedTuple):
    """A place in a JSON text. It never changes, so that a token can be tried out."""

    frames: tuple[tuple[bytes, ...] | None, ...] = ()
    """For each open object its sorted keys, with their quotes, and None for each open array."""
    key: bytes | None = None
    """The text of the key that is being written, or is due."""
    in_string: bool = False
    is_escaped: bool = False

    def after(self, text: bytes) -> _Place | None:
        """Return the place after `text`, or None if that repeats a key."""
        frames, key, in_string, is_escaped = self
        for byte in text:
            if in_string or byte == _QUOTE:
                in_string = not in_string or is_escaped or byte != _QUOTE
                is_escaped = not is_escaped and byte == _BACKSLASH
                key = None if key is None else key + bytes([byte])
                if key is not None and not in_string:
                    seen, key = frames[-1] or (), _plain(key)
                    if seen[(at := bisect_left(seen, key)) : at + 1] == (key,):
                        return None
                    frames, key = (*frames[:-1], (*seen[:at], key, *seen[at:])), None
            elif byte in (_OPEN_OBJECT, _OPEN_ARRAY):
                frames, key = ((*frames, ()), b"") if byte == _OPEN_OBJECT else ((*frames, None), None)
            elif byte in b"}]":
                frames, key = frames[:-1], None
            elif byte == _COMMA and frames[-1] is not None:
                key = b""
        return _Place(frames, key, in_string, is_escaped)

    def starts_seen_key(self, text: bytes | None) -> bool:
        """Whether the innermost object has a key that starts with `text`."""
        if text is None or not (seen := self.frames[-1]):
            return False
        return (at := bisect_left(seen, text)) < len(seen) and seen[at].startswith(text)


class UniqueKeys(Constraint):
    """Allows what `inner` allows, without repeated keys.

    If `may_run_out`, as under a pattern such as `^[a-z]{2}$`, it also refuses the start of a key that can only repeat.
    """

    def __init__(self, inner: JsonConstraint, table: TokenTable, *, may_run_out: bool) -> None:
        self._inner = inner
        self._table = table
        self._may_run_out = may_run_out
        self._place = _Place()

    def allowed(self, tokens: Sequence[int]) -> int:
        count, place, text = self._inner.allowed(tokens), self._place, b""
        for index, token in enumerate(tokens[:count]):
            if token not in self._table.eog:
                text += (piece := self._table.pieces[token])
                if (after := place.after(piece)) is None or not self._can_go_on(after, text):
                    return index
                place = after
        return count

    def prepare(self) -> None:
        self._inner.prepare()

    def mask(self, logits: NDArray[np.float32], keep: int) -> None:
        self._inner.mask(logits, keep)
        place, checked = self._place, set(self._table.eog)
        is_on_seen_key = place.in_string and place.starts_seen_key(place.key)
        while True:
            tokens = top_token_ids(logits, keep)
            if not (is_on_seen_key and self._may_run_out):
                tokens = tokens[self._table.has_quote_or_comma[tokens]]
            refused = [t for t in tokens.tolist() if t not in checked and not self._is_fine(self._table.pieces[t])]
            logits[refused] = -np.inf
            checked.update(tokens.tolist())
            if refused and not np.isfinite(logits.max()):
                raise DecodeError("The schema needs another key, and every one that it allows has been written")
            if not (refused and keep):
                return

    def accept(self, token: int) -> None:
        self._inner.accept(token)
        if (after := self._place.after(self._table.pieces[token])) is None:
            raise DecodeError("The grammar cannot go on: a key is repeated")
        self._place = after

    def forced(self) -> list[int]:
        tokens = self._inner.forced()
        return tokens[: self.allowed(tokens)] if tokens else tokens

    def finished(self) -> bool:
        return self._inner.finished()

    def fork(self) -> UniqueKeys:
        other = UniqueKeys(self._inner.fork(), self._table, may_run_out=self._may_run_out)
        other._place = self._place
        return other

    def _is_fine(self, piece: bytes) -> bool:
        if not self._may_run_out and self._place.key is None and piece.count(b'"') < 2:
            return True
        return (after := self._place.after(piece)) is not None and self._can_go_on(after, piece)

    def _can_go_on(self, place: _Place, text: bytes) -> bool:
        """Whether a key that is due at `place`, which `text` leads to, can be a new one."""
        if not (self._may_run_out and place.key is not None and place.starts_seen_key(place.key)):
            return True
        pending: list[tuple[bytes, LLMatcher]] = [(place.key, self._inner.byte_matcher_after(text))]
        while pending:
            key, matcher = pending.pop()
            if matcher.is_error():
                return True  # The matcher has hit its limits, so it cannot rule the key out.
            following = [key + bytes([byte]) for byte in next_bytes(matcher)]
            if not all(map(place.starts_seen_key, following)):
                return True
            for longer in (one for one in following if one not in (place.frames[-1] or ())):
                (ahead := matcher.deep_copy()).consume_token(longer[-1])
                pending.append((longer, ahead))
        return False


def _plain(key: bytes) -> bytes:
    """Return a key in the one spelling that all of its escapes come to."""
    return json.dumps(json.loads(key), ensure_ascii=False).encode(errors="replace") if b"\\" in key else key
