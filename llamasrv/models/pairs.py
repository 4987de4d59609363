"""How a reranker reads a query and a document."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llamasrv import native

# Metadata of a converted reranker: what to add to a token id to mark it as part of the document, not of the query.
SECOND_SEGMENT_KEY = "llamasrv.second_segment_offset"


def encode_pair(model: native.Model, query: str, text: str) -> list[int]:
    """A query and a document as one input, in the form that the model was trained on."""
    vocab, metadata = model.vocab, model.metadata
    if template := metadata.get("tokenizer.chat_template.rerank"):
        return _fill(vocab, template, {"{query}": query, "{document}": text})
    # RoBERTa has two separators between the texts, and BERT has one.
    doubles_separator = metadata.get("tokenizer.ggml.add_sep_token") == "true"
    doubles_separator &= metadata["tokenizer.ggml.model"] != "bert"
    between = [vocab.sep] if doubles_separator and vocab.sep is not None else []
    offset = int(metadata.get(SECOND_SEGMENT_KEY, 0))
    return vocab.encode(query) + between + [token + offset for token in vocab.encode(text)[int(vocab.adds_bos) :]]


def _fill(vocab: native.Vocab, template: str, values: dict[str, str]) -> list[int]:
    """The template is cut at its markers before the values go in, so that a marker in a value stays text."""
    markers = sorted((marker for marker in vocab.markers if marker in template), key=len, reverse=True)
    tokens = []
    for part in re.split(f"({'|'.join(map(re.escape, markers))})", template) if markers else [template]:
        if part in markers:
            tokens.append(vocab.markers[part])
        else:
            text = re.sub(r"\{query\}|\{document\}", lambda field: values[field[0]], part)
            tokens += vocab.encode(text, add_special=False)
    return tokens
