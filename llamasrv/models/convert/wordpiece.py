"""Converts BERT's WordPiece tokenizer to GGUF metadata."""

from __future__ import annotations

from gguf import TokenType

from llamasrv.models.convert.checkpoint import Metadata, UnsupportedError
from llamasrv.models.convert.tokenizer import SPACE, Vocabulary, special_tokens_around_text, step_types
from llamasrv.models.sources import Source


def wordpiece_metadata(source: Source, size: int) -> Metadata:
    """Return the tokenizer metadata of a BERT model with `size` embeddings."""
    vocabulary = Vocabulary(source, size, "WordPiece")
    spec, normalizer = vocabulary.spec, vocabulary.spec.normalizer or {}
    if (
        step_types(spec.normalizer) != ["BertNormalizer"]
        or step_types(spec.pre_tokenizer) != ["BertPreTokenizer"]
        or not normalizer.get("handle_chinese_chars", True)
        or spec.model.continuing_subword_prefix != "##"
    ):
        raise UnsupportedError("its WordPiece tokenizer does not split text as BERT's does")
    for token, text in enumerate(vocabulary.tokens):
        if vocabulary.types[token] == TokenType.NORMAL:  # llama.cpp marks word starts, not continuations.
            vocabulary.tokens[token] = text[2:] if text.startswith("##") and len(text) > 2 else SPACE + text
    first, last = special_tokens_around_text(vocabulary)
    if first is None or last is None:
        raise UnsupportedError("its tokenizer does not frame text with [CLS] and [SEP]")
    lowercase = bool(normalizer.get("lowercase", True))
    strip_accents = normalizer.get("strip_accents")
    return vocabulary.metadata(
        "bert",
        bos=first,
        seperator=last,  # The format spells it so.
        unknown=vocabulary.ids.get(spec.model.unk_token or ""),
        padding=vocabulary.special_token("pad"),
        mask=vocabulary.special_token("mask"),
    ) | {
        "tokenizer.ggml.normalizer.lowercase": lowercase,
        "tokenizer.ggml.normalizer.strip_accents": lowercase if strip_accents is None else bool(strip_accents),
    }
