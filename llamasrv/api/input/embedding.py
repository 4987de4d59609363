"""Validates and tokenizes the inputs of an `Embedder`, and packs them into batches."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from llamasrv import native
from llamasrv.errors import ContextOverflowError, RequestError
from llamasrv.models.pairs import encode_pair

Tokens = list[int]

# No real text has more characters to a token, so a longer one is refused without being tokenized.
_CHARACTERS_PER_TOKEN = 256
# A text that will be truncated is first cut to this many characters for each token of the context.
_TRUNCATED_CHARACTERS_PER_TOKEN = 32
# BERT reads a word of over 100 characters as unknown, as it does a letter of Linear B. Each ideograph is a word.
_LETTER = r"[^\W_\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]"
_OVERLONG_WORD, _UNKNOWN_WORD = re.compile(f"(?<!{_LETTER}){_LETTER}{{101,}}"), "\U00010000"


class EmbeddingInputs:
    """Tokenizes for one model, and refuses an input that is empty or exceeds the context length."""

    def __init__(self, model: native.Model, n_ctx: int, *, is_reranker: bool) -> None:
        self._model = model
        self._n_ctx = n_ctx
        self._is_reranker = is_reranker
        metadata = model.metadata
        self._is_wordpiece = metadata.get("tokenizer.ggml.model") == "bert"
        lowercase = metadata.get("tokenizer.ggml.normalizer.lowercase", "true")
        self._strips_accents = metadata.get("tokenizer.ggml.normalizer.strip_accents", lowercase) == "true"

    def tokens(self, item: Any, index: int, truncate: bool) -> Tokens:
        """Return the tokens of a text or a list of ids. `index` names it in errors."""
        if isinstance(item, str):
            return self._encode(self._model.vocab.encode, item, index, truncate)
        if isinstance(item, bytes | bytearray) or not isinstance(item, Sequence | np.ndarray):
            raise RequestError(
                f"Input {index} must be text or a list of token ids, not {type(item).__name__}.", "texts"
            )
        tokens = self._model.vocab.check(item)
        return self._check_length(self._cut(tokens, self._model.vocab.encode("")) if truncate else tokens, index)

    def pairs(self, query: str, texts: Iterable[str], truncate: bool) -> list[Tokens]:
        """Return the tokens of `query` paired with each text, for a reranker. Only the texts are ever cut."""
        if not isinstance(query, str):
            raise RequestError(f"The query must be text, not {type(query).__name__}.", "query")
        pairs = []
        for index, text in enumerate(as_list(texts)):
            if not isinstance(text, str):
                raise RequestError(f"Input {index} must be text, not {type(text).__name__}.", "texts")
            self._check_characters(len(query), index)
            pairs.append(
                self._encode(partial(encode_pair, self._model, self._normalized(query)), text, index, truncate)
            )
        return pairs

    def _encode(self, encode: Callable[[str], Tokens], text: str, index: int, truncate: bool) -> Tokens:
        if truncate:
            tokens = encode(self._normalized(text[: self._n_ctx * _TRUNCATED_CHARACTERS_PER_TOKEN]))
            return self._check_length(self._cut(tokens, encode("")) if len(tokens) > self._n_ctx else tokens, index)
        self._check_characters(len(text), index)
        return self._check_length(encode(self._normalized(text)), index)

    def _normalized(self, text: str) -> str:
        """Return a text that llama.cpp's WordPiece tokenizes as BERT's does `text`."""
        if not self._is_wordpiece:
            return text
        # llama.cpp strips accents by keeping the first part of each character, which is a third of a Hangul syllable.
        text = unicodedata.normalize("NFD", text) if self._strips_accents else text
        return _OVERLONG_WORD.sub(_UNKNOWN_WORD, text)

    def _cut(self, tokens: Tokens, frame: Tokens) -> Tokens:
        """Cut the end off a text's tokens. `frame` is those of an empty text, whose ending pooling may need."""
        if len(tokens) <= self._n_ctx or len(frame) >= self._n_ctx:
            return tokens
        pairs = enumerate(zip(reversed(tokens), reversed(frame), strict=False))
        n_closing = next((count for count, (own, framing) in pairs if own != framing), len(frame))
        return tokens[: self._n_ctx - n_closing] + tokens[len(tokens) - n_closing :]

    def _check_characters(self, count: int, index: int) -> None:
        if count > self._n_ctx * _CHARACTERS_PER_TOKEN:
            raise self._overflow(index, f"{count} characters")

    def _check_length(self, tokens: Tokens, index: int) -> Tokens:
        if not tokens:
            raise RequestError(f"Input {index} is empty.", "texts")
        if len(tokens) > self._n_ctx:
            raise self._overflow(index, f"{len(tokens)} tokens")
        return tokens

    def _overflow(self, index: int, size: str) -> ContextOverflowError:
        what = f"input {index} and the query have" if self._is_reranker else f"input {index} has"
        fix = "Split it, or set truncate" + (", or raise n_ctx." if self._n_ctx < self._model.n_ctx_train else ".")
        return ContextOverflowError(
            f"This model's maximum context length is {self._n_ctx} tokens, but {what} {size}. {fix}", "texts"
        )


def packs(inputs: Iterable[Tokens], max_tokens: int, max_sequences: int) -> Iterator[list[Tokens]]:
    """Group the inputs in order, within both limits. An input longer than `max_tokens` goes alone."""
    pack: list[Tokens] = []
    size = 0
    for tokens in inputs:
        if pack and (size + len(tokens) > max_tokens or len(pack) == max_sequences):
            yield pack
            pack, size = [], 0
        pack.append(tokens)
        size += len(tokens)
    if pack:
        yield pack


def as_list(texts: Any) -> list[Any]:
    """Return an iterable of inputs as a list. A single string is refused."""
    if isinstance(texts, str | bytes | bytearray | dict) or not isinstance(texts, Iterable):
        raise RequestError(f"Expected a list of texts, not {type(texts).__name__}.", "texts")
    return list(texts)
