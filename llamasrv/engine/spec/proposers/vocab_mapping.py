"""Maps a sequence's tokens into a draft model's vocabulary, and its draft tokens back."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from llamasrv.engine.output.detokenizer import Detokenizer
from llamasrv.native import Vocab

# New text can merge with the tokens before it, so this many are tokenized again with it.
OVERLAP = 4


def _encode_fragment(vocab: Vocab, text: str) -> list[int]:
    """Tokenize the middle of a text. Some tokenizers add a leading space, so a line break goes first to take it."""
    anchor = vocab.encode("\n", add_special=False)
    tokens = vocab.encode("\n" + text, add_special=False, parse_special=True)
    if tokens[: len(anchor)] == anchor:
        return tokens[len(anchor) :]
    return vocab.encode(text, add_special=False, parse_special=True)


class VocabMapping:
    """One sequence's tokens as the draft model sees them, retokenized from their text if `by_text`.

    A poor mapping lowers the acceptance rate, and never changes the output.
    """

    def __init__(self, target: Vocab, draft: Vocab, *, by_text: bool) -> None:
        self.tokens = array("i", [draft.bos] if by_text and draft.adds_bos and draft.bos is not None else [])
        self._n_mapped = 0
        """How many of the target's tokens have been mapped."""
        self._target = target
        self._draft = draft
        self._by_text = by_text
        self._text = Detokenizer()

    def sync(self, tokens: array[int]) -> int:
        """Map the new ones among the target's `tokens`. Returns how many of `self.tokens` are unchanged."""
        new, self._n_mapped, kept = tokens[self._n_mapped :], len(tokens), len(self.tokens)
        if not self._by_text:
            self.tokens.extend(token if token < self._draft.size else 0 for token in new)
            return kept
        text = self._text.feed(b"".join(map(self._target.piece, new)))
        start = kept
        # The overlap stops at a control token, after which some tokenizers would add a space each time.
        while start > max(0, kept - OVERLAP) and self._draft.piece(self.tokens[start - 1], special=False):
            start -= 1
        tail = b"".join(map(self._draft.piece, self.tokens[start:]))
        if tail.isascii():
            kept, text = start, tail.decode() + text
        self.tokens[kept:] = array("i", _encode_fragment(self._draft, text))
        return kept

    def to_target(self, draft: Sequence[int]) -> list[int]:
        """Return the text of draft tokens in the target's vocabulary."""
        return _encode_fragment(self._target, b"".join(map(self._draft.piece, draft)).decode(errors="replace"))
