"""Tokenizes a query and a document as one input for a reranker."""

from __future__ import annotations

import re

from llamasrv import native
from llamasrv.errors import ModelError

# Metadata of a converted reranker: the offset added to a token id to mark it as document rather than query.
SECOND_SEGMENT_KEY = "llamasrv.second_segment_offset"


def check_reranker(model: native.Model) -> None:
    """Refuse a BERT cross-encoder that another tool converted, whose scores would be far from the model's own.

    llama.cpp's converter drops its pooling layer, and llama.cpp ignores the token types that mark the document.
    """
    metadata = model.metadata
    has_types = int(metadata.get("tokenizer.ggml.token_type_count", 1)) > 1
    if model.architecture == "bert" and has_types and SECOND_SEGMENT_KEY not in metadata:
        raise ModelError(
            f"{model.path.name} is a BERT reranker that llamasrv did not convert. It lacks what tells the document "
            "from the query, so its scores would be wrong. Give the repository or folder that it was made from, "
            "such as cross-encoder/ms-marco-MiniLM-L6-v2, and llamasrv converts that."
        )


def encode_pair(model: native.Model, query: str, text: str) -> list[int]:
    """Tokenize a query and a document as one input, in the form that the model was trained on."""
    vocab, metadata = model.vocab, model.metadata
    if template := metadata.get("tokenizer.chat_template.rerank"):
        return _fill(vocab, template, {"{query}": query, "{document}": text})
    # RoBERTa has two separators between the texts, and BERT has one.
    doubles_separator = metadata.get("tokenizer.ggml.add_sep_token") == "true"
    doubles_separator &= metadata["tokenizer.ggml.model"] != "bert"
    between = [vocab.sep] if doubles_separator and vocab.sep is not None else []
    offset = int(metadata.get(SECOND_SEGMENT_KEY, 0))
    query_tokens, document_tokens = vocab.encode(query), vocab.encode(text)
    if vocab.adds_bos:
        document_tokens = document_tokens[1:]
    return query_tokens + between + [token + offset for token in document_tokens]


def _fill(vocab: native.Vocab, template: str, values: dict[str, str]) -> list[int]:
    """Fill in and tokenize a template. It is split at its special tokens first, so that one in a value stays text."""
    markers = sorted((marker for marker in vocab.markers if marker in template), key=len, reverse=True)
    tokens = []
    for part in re.split(f"({'|'.join(map(re.escape, markers))})", template) if markers else [template]:
        if part in markers:
            tokens.append(vocab.markers[part])
        else:
            text = re.sub(r"\{query\}|\{document\}", lambda field: values[field[0]], part)
            tokens += vocab.encode(text, add_special=False)
    return tokens
