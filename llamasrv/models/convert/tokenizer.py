"""Reads tokenizer.json and its companions, for `bpe` and `wordpiece` to turn into GGUF metadata.

llama.cpp has a fixed set of tokenizers. One is chosen only if tokenizer.json describes exactly it: a near miss
would give a model that runs, and is quietly worse.
"""

from __future__ import annotations

import logging
from typing import Any

from gguf import TokenType
from pydantic import BaseModel, NonNegativeInt

from llamasrv.models.convert.checkpoint import HandOverError, Metadata, UnsupportedError, read_settings
from llamasrv.models.sources import Source

logger = logging.getLogger(__name__)

SPACE = "▁"

Step = dict[str, Any]


class _Added(BaseModel):
    id: NonNegativeInt
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _Model(BaseModel):
    type: str | None = None
    vocab: dict[str, NonNegativeInt] | list[Any]
    merges: list[tuple[str, str] | str] = []
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class Tokenizer(BaseModel):
    """tokenizer.json."""

    model: _Model
    added_tokens: list[_Added] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


class _Content(BaseModel):
    content: str


class _NamedTemplate(BaseModel):
    name: str
    template: str


class TokenizerConfig(BaseModel):
    """tokenizer_config.json, or special_tokens_map.json."""

    bos_token: str | _Content | None = None
    eos_token: str | _Content | None = None
    unk_token: str | _Content | None = None
    pad_token: str | _Content | None = None
    mask_token: str | _Content | None = None
    chat_template: str | list[_NamedTemplate] | None = None


class Vocabulary:
    """A tokenizer's tokens and their types, padded to the model's `size` embeddings."""

    def __init__(self, source: Source, size: int, kind: str) -> None:
        self.spec = spec = read_settings(source, "tokenizer.json", Tokenizer)
        if spec.model.type not in (kind, None) or not isinstance(spec.model.vocab, dict):
            raise HandOverError(f"its tokenizer is {spec.model.type or 'Unigram'}, not {kind}")
        self.ids = spec.model.vocab | {added.content: added.id for added in spec.added_tokens}
        self.tokens = [f"[PAD{token}]" for token in range(size)]
        self.types = [int(TokenType.UNUSED)] * size
        for text, token in self.ids.items():
            if token >= size:
                raise UnsupportedError(f"its token {text!r} has the id {token}, but vocab_size is {size}")
            self.tokens[token], self.types[token] = text, int(TokenType.NORMAL)
        for added in spec.added_tokens:
            self.types[added.id] = int(TokenType.CONTROL if added.special else TokenType.USER_DEFINED)
            if added.lstrip or added.rstrip:
                logger.warning("transformers drops the spaces beside %r, but llama.cpp keeps them", added.content)
        self.configs = [
            read_settings(source, f"{name}.json", TokenizerConfig)
            for name in ("tokenizer_config", "special_tokens_map")
        ]

    def special_token(self, name: str) -> int | None:
        """Return the id of the token that the configs name for a role such as "bos", if any."""
        for config in self.configs:
            if token := getattr(config, f"{name}_token"):
                return self.ids.get(token if isinstance(token, str) else token.content)
        return None

    def metadata(self, model: str, **special: int | None) -> Metadata:
        """Return the GGUF keys for the token list, the tokenizer `model` and the ids in `special`."""
        if len(set(self.tokens)) != len(self.tokens):  # llama.cpp would abort.
            raise UnsupportedError("two of its tokens have the same text")
        return {
            "tokenizer.ggml.model": model,
            "tokenizer.ggml.tokens": self.tokens,
            "tokenizer.ggml.token_type": self.types,
        } | {f"tokenizer.ggml.{name}_token_id": token for name, token in special.items() if token is not None}


def flatten_steps(step: Step | None) -> list[Step]:
    """Return the steps of a normalizer, pre-tokenizer or post-processor, with nested sequences expanded."""
    if step is None:
        return []
    if step.get("type") != "Sequence":
        return [step]
    parts = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
    return [inner for part in parts for inner in flatten_steps(part)]


def step_types(step: Step | None) -> list[str]:
    return [str(part.get("type")) for part in flatten_steps(step)]


def special_tokens_around_text(vocabulary: Vocabulary) -> tuple[int | None, int | None]:
    """Return the tokens that the tokenizer puts before and after a text."""
    for step in flatten_steps(vocabulary.spec.post_processor):
        match step:
            case {"type": "ByteLevel"}:
                continue
            case {"type": "BertProcessing", "cls": [_, int(first)], "sep": [_, int(last)]}:
                return first, last
            case {"type": "TemplateProcessing", "single": list(items)}:
                match [_template_item(vocabulary, item) for item in items]:
                    case [None]:
                        return None, None
                    case [int(first), None]:
                        return first, None
                    case [None, int(last)]:
                        return None, last
                    case [int(first), None, int(last)]:
                        return first, last
        raise UnsupportedError(f"its tokenizer frames text in an unknown way ({step.get('type')})")
    return None, None


def _template_item(vocabulary: Vocabulary, item: object) -> int | str | None:
    """Return a special token's id, None for the text itself, or "unknown" for anything else."""
    match item:
        case {"Sequence": _}:
            return None
        case {"SpecialToken": {"id": str(text)}} if text in vocabulary.ids:
            return vocabulary.ids[text]
    return "unknown"
