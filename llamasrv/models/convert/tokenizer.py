"""tokenizer.json and its companions as GGUF metadata.

llama.cpp has a fixed set of tokenizers. One is chosen only if tokenizer.json describes exactly it: a near miss
would give a model that runs, and is quietly worse.
"""

from __future__ import annotations

import logging
import re
from typing import Any

from gguf import TokenType
from pydantic import BaseModel, NonNegativeInt

from llamasrv.models.convert.checkpoint import Metadata, UnsupportedError, read_settings
from llamasrv.models.sources import Source

logger = logging.getLogger(__name__)

_SPACE = "▁"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# (the splitting steps, whether a word that is in the vocabulary skips the merges) -> llama.cpp's name for it
_PRE_TOKENIZERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_WORDS + r"\p{N}{1,3}" + _REST, "bytes"), True): "llama-bpe",
    ((_WORDS + r"\p{N}{1,3}" + _REST, "bytes"), False): "smaug-bpe",
    ((_WORDS + r"\p{N}" + _REST, "bytes"), False): "qwen2",
}
# llama.cpp ends a reply at these by their text. A GGUF has two keys for others, besides EOS.
_KNOWN_ENDINGS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "</s>"}
_ENDING_KEYS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")

_Step = dict[str, Any]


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


class _Tokenizer(BaseModel):
    model: _Model
    added_tokens: list[_Added] = []
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Step | None = None


class _Content(BaseModel):
    content: str


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _Roles(BaseModel):
    """tokenizer_config.json, or special_tokens_map.json."""

    bos_token: str | _Content | None = None
    eos_token: str | _Content | None = None
    unk_token: str | _Content | None = None
    pad_token: str | _Content | None = None
    mask_token: str | _Content | None = None
    chat_template: str | list[_NamedTemplate] | None = None


class _Generation(BaseModel):
    """generation_config.json, or config.json."""

    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None


class _Vocabulary:
    def __init__(self, source: Source, size: int, kind: str) -> None:
        self.spec = spec = read_settings(source, "tokenizer.json", _Tokenizer)
        if spec.model.type not in (kind, None) or not isinstance(spec.model.vocab, dict):
            raise UnsupportedError(f"its tokenizer is {spec.model.type or 'Unigram'}, not {kind}")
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
        self.roles = [
            read_settings(source, f"{name}.json", _Roles) for name in ("tokenizer_config", "special_tokens_map")
        ]

    def role(self, name: str) -> int | None:
        for roles in self.roles:
            if token := getattr(roles, f"{name}_token"):
                return self.ids.get(token if isinstance(token, str) else token.content)
        return None

    def metadata(self, model: str, **special: int | None) -> Metadata:
        if len(set(self.tokens)) != len(self.tokens):  # llama.cpp would abort.
            raise UnsupportedError("two of its tokens have the same text")
        return {
            "tokenizer.ggml.model": model,
            "tokenizer.ggml.tokens": self.tokens,
            "tokenizer.ggml.token_type": self.types,
        } | {f"tokenizer.ggml.{name}_token_id": token for name, token in special.items() if token is not None}


def bpe_metadata(source: Source, size: int) -> Metadata:
    """The tokenizer, end tokens and chat templates of a generative model with `size` embeddings."""
    vocabulary = _Vocabulary(source, size, "BPE")
    model = vocabulary.spec.model
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        raise UnsupportedError("its BPE tokenizer marks parts of words with a prefix or suffix")
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.merges]
    splitting = _sentencepiece(vocabulary, merges) if model.byte_fallback else _byte_level(vocabulary.spec, merges)
    configs = [read_settings(source, file, _Generation) for file in ("generation_config.json", "config.json")]
    first, last = _framing(vocabulary)
    beginnings = [first, vocabulary.role("bos"), *(config.bos_token_id for config in configs)]
    listed = next((config.eos_token_id for config in configs if config.eos_token_id is not None), [])
    endings = [last, vocabulary.role("eos"), *(listed if isinstance(listed, list) else [listed])]
    return (
        vocabulary.metadata(
            "llama" if model.byte_fallback else "gpt2",
            bos=next((token for token in beginnings if token is not None and 0 <= token < size), None),
            unknown=vocabulary.role("unk"),
            padding=vocabulary.role("pad"),
        )
        | {"tokenizer.ggml.add_bos_token": first is not None, "tokenizer.ggml.add_eos_token": last is not None}
        | splitting
        | _endings(vocabulary, [token for token in endings if token is not None and 0 <= token < size])
        | _chat_templates(source, vocabulary.roles[0])
    )


def wordpiece_metadata(source: Source, size: int) -> Metadata:
    """The tokenizer of a BERT model with `size` embeddings."""
    vocabulary = _Vocabulary(source, size, "WordPiece")
    spec, normalizer = vocabulary.spec, vocabulary.spec.normalizer or {}
    if (
        _kinds(spec.normalizer) != ["BertNormalizer"]
        or _kinds(spec.pre_tokenizer) != ["BertPreTokenizer"]
        or not normalizer.get("handle_chinese_chars", True)
        or spec.model.continuing_subword_prefix != "##"
    ):
        raise UnsupportedError("its WordPiece tokenizer does not split text as BERT's does")
    for token, text in enumerate(vocabulary.tokens):
        if vocabulary.types[token] == TokenType.NORMAL:  # llama.cpp marks where words start, not where they go on.
            vocabulary.tokens[token] = text[2:] if text.startswith("##") and len(text) > 2 else _SPACE + text
    first, last = _framing(vocabulary)
    if first is None or last is None:
        raise UnsupportedError("its tokenizer does not frame text with [CLS] and [SEP]")
    lowercase = bool(normalizer.get("lowercase", True))
    strip_accents = normalizer.get("strip_accents")
    return vocabulary.metadata(
        "bert",
        bos=first,
        seperator=last,  # The format spells it so.
        unknown=vocabulary.ids.get(spec.model.unk_token or ""),
        padding=vocabulary.role("pad"),
        mask=vocabulary.role("mask"),
    ) | {
        "tokenizer.ggml.normalizer.lowercase": lowercase,
        "tokenizer.ggml.normalizer.strip_accents": lowercase if strip_accents is None else bool(strip_accents),
    }


def _steps(step: _Step | None) -> list[_Step]:
    if step is None:
        return []
    if step.get("type") != "Sequence":
        return [step]
    parts = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
    return [inner for part in parts for inner in _steps(part)]


def _kinds(step: _Step | None) -> list[str]:
    return [str(part.get("type")) for part in _steps(step)]


def _describe(step: _Step) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
    return str(step)


def _byte_level(spec: _Tokenizer, merges: list[str]) -> Metadata:
    steps = tuple(_describe(step) for step in _steps(spec.pre_tokenizer))
    name = _PRE_TOKENIZERS.get((steps, spec.model.ignore_merges))
    if name is None:
        raise UnsupportedError(f"its pre-tokenizer is not a known one ({', '.join(steps) or 'it has none'})")
    if _kinds(spec.normalizer) not in ([], ["NFC"]):
        raise UnsupportedError(f"its tokenizer normalizes text with {', '.join(_kinds(spec.normalizer))}")
    if not merges:
        raise UnsupportedError("its BPE tokenizer has no merges")
    return {
        "tokenizer.ggml.pre": name,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.normalizer.nfc": bool(_kinds(spec.normalizer)),
        "tokenizer.ggml.clean_spaces": False,
    }


def _sentencepiece(vocabulary: _Vocabulary, merges: list[str]) -> Metadata:
    """llama.cpp joins any two pieces that make a token, best score first. So a token's score is its merge's rank."""
    ranks = {merge: rank for rank, merge in enumerate(merges)}
    pieces = {text for text, kind in zip(vocabulary.tokens, vocabulary.types, strict=True) if kind == TokenType.NORMAL}
    scores = [0.0] * len(vocabulary.tokens)
    for token, text in enumerate(vocabulary.tokens):
        if _BYTE.fullmatch(text):
            vocabulary.types[token] = int(TokenType.BYTE)
        elif text == vocabulary.spec.model.unk_token:
            vocabulary.types[token] = int(TokenType.UNKNOWN)
        elif text in pieces:
            cuts = [cut for cut in range(1, len(text)) if text[:cut] in pieces and text[cut:] in pieces]
            joins = [ranks.get(f"{text[:cut]} {text[cut:]}", -1) for cut in cuts]
            if -1 in joins:
                raise UnsupportedError(
                    f"its byte-fallback BPE tokenizer does not build {text!r} as SentencePiece would"
                )
            scores[token] = -float(min(joins, default=0))
    if vocabulary.types.count(TokenType.BYTE) != 256:  # llama.cpp would abort at the first byte that is missing.
        raise UnsupportedError("its byte-fallback tokenizer does not have a token for each of the 256 bytes")
    return {"tokenizer.ggml.scores": scores, "tokenizer.ggml.add_space_prefix": _prepends_space(vocabulary.spec)}


def _prepends_space(spec: _Tokenizer) -> bool:
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    match _steps(spec.normalizer), _steps(spec.pre_tokenizer):
        case [{"type": "Prepend", "prepend": "▁"}, step], [] if step == replace:
            return True
        case [step], [] if step == replace:
            return False
        case [], [{"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}]:
            if scheme != "never":
                logger.warning(
                    "llama.cpp puts a space before a text and after every special token, as SentencePiece does; "
                    "this model's tokenizer.json leaves some of those out"
                )
            return bool(scheme != "never")
    raise UnsupportedError("its byte-fallback tokenizer does not treat spaces as SentencePiece does")


def _framing(vocabulary: _Vocabulary) -> tuple[int | None, int | None]:
    """The tokens that the tokenizer puts before and after a text."""
    for step in _steps(vocabulary.spec.post_processor):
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


def _template_item(vocabulary: _Vocabulary, item: object) -> int | str | None:
    """A special token's id, or None for the place of the text."""
    match item:
        case {"Sequence": _}:
            return None
        case {"SpecialToken": {"id": str(text)}} if text in vocabulary.ids:
            return vocabulary.ids[text]
    return "unknown"


def _endings(vocabulary: _Vocabulary, endings: list[int]) -> Metadata:
    if not endings:
        raise UnsupportedError("neither its tokenizer_config.json nor its generation_config.json names an EOS token")
    eos, *rest = dict.fromkeys(endings)
    others = [token for token in rest if vocabulary.tokens[token] not in _KNOWN_ENDINGS]
    if len(others) > len(_ENDING_KEYS):
        raise UnsupportedError(f"it has more end-of-generation tokens than a GGUF can name: {[eos, *rest]}")
    return {"tokenizer.ggml.eos_token_id": eos} | dict(zip(_ENDING_KEYS, others, strict=False))


def _chat_templates(source: Source, roles: _Roles) -> Metadata:
    """Template files win over tokenizer_config.json, as in transformers."""
    templates = {
        found[1] or "default": source.fetch(file).read_text("utf-8-sig")
        for file in source.files
        if (found := re.fullmatch(r"(?:chat_template|additional_chat_templates/(.+))\.jinja", file))
    }
    if not templates and isinstance(roles.chat_template, str):
        templates = {"default": roles.chat_template}
    elif not templates and isinstance(roles.chat_template, list):
        templates = {named.name: named.template for named in roles.chat_template}
    return {
        "tokenizer.chat_template" + ("" if name == "default" else f".{name}"): text for name, text in templates.items()
    }
