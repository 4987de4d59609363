"""Carries a job's tokens into a draft model's vocabulary, and its drafts back."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from llamasrv.engine.text import TextStream
from llamasrv.native import Vocab

# New text can merge with the tokens before it, so this many are tokenized again with it.
OVERLAP = 4


def same_tokens(target: Vocab, draft: Vocab) -> bool:
    """Sizes may differ by the unused tokens that pad a model's output to a round number."""
    shared = min(target.size, draft.size)
    sample = range(0, shared, max(1, shared // 2000))
    return max(target.size, draft.size) - shared <= 512 and all(target.piece(t) == draft.piece(t) for t in sample)


def _encode_fragment(vocab: Vocab, text: str) -> list[int]:
    """Some tokenizers put a space before a text, which is wrong in its middle. A line break takes that space."""
    anchor = vocab.encode("\n", add_special=False)
    tokens = vocab.encode("\n" + text, add_special=False, parse_special=True)
    if tokens[: len(anchor)] == anchor:
        return tokens[len(anchor) :]
    return vocab.encode(text, add_special=False, parse_special=True)


class Translation:
    """One job's tokens as the draft model sees them. A poor translation costs acceptance, never correctness."""

    def __init__(self, target: Vocab, draft: Vocab, *, by_text: bool) -> None:
        self.tokens = array("i", [draft.bos] if by_text and draft.adds_bos and draft.bos is not None else [])
        self.read = 0
        """How many of the job's tokens have been translated."""
        self._target = target
        self._draft = draft
        self._by_text = by_text
        self._text = TextStream()

    def follow(self, tokens: array[int]) -> int:
        """Catch up with the job. Returns how many of `self.tokens` are as they were."""
        new, self.read, kept = tokens[self.read :], len(tokens), len(self.tokens)
        if not self._by_text:
            self.tokens.extend(token if token < self._draft.size else 0 for token in new)
            return kept
        text = self._text.feed(b"".join(map(self._target.piece, new)))
        start = kept
        # Never across a control token, after which some tokenizers would add a space each time.
        while start > max(0, kept - OVERLAP) and self._draft.piece(self.tokens[start - 1], special=False):
            start -= 1
        tail = b"".join(map(self._draft.piece, self.tokens[start:]))
        if tail.isascii():
            kept, text = start, tail.decode() + text
        self.tokens[kept:] = array("i", _encode_fragment(self._draft, text))
        return kept

    def back(self, draft: Sequence[int]) -> list[int]:
        if not self._by_text:
            return [token if token < self._target.size else 0 for token in draft]
        return _encode_fragment(self._target, b"".join(map(self._draft.piece, draft)).decode(errors="replace"))
