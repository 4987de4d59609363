"""Converts a generative model's tokenizer (byte-level BPE or SentencePiece BPE) to GGUF metadata."""

from __future__ import annotations

import logging
import re

from gguf import TokenType
from pydantic import BaseModel

from llamasrv.models.convert.checkpoint import HandOverError, Metadata, UnsupportedError, read_settings
from llamasrv.models.convert.tokenizer import (
    SPACE,
    Step,
    Tokenizer,
    TokenizerConfig,
    Vocabulary,
    flatten_steps,
    special_tokens_around_text,
    step_types,
)
from llamasrv.models.sources import Source

logger = logging.getLogger(__name__)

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
# llama.cpp recognizes these end-of-generation tokens by their text. A GGUF has two keys for others, besides EOS.
_KNOWN_EOG_TEXTS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "</s>"}
_EXTRA_EOG_KEYS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")


class _GenerationConfig(BaseModel):
    """generation_config.json, or config.json."""

    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None


def bpe_metadata(source: Source, size: int) -> Metadata:
    """Return the tokenizer, end tokens and chat templates of a generative model with `size` embeddings."""
    vocabulary = Vocabulary(source, size, "BPE")
    model = vocabulary.spec.model
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        raise UnsupportedError("its BPE tokenizer marks parts of words with a prefix or suffix")
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.merges]
    splitting = _sentencepiece(vocabulary, merges) if model.byte_fallback else _byte_level(vocabulary.spec, merges)
    configs = [read_settings(source, file, _GenerationConfig) for file in ("generation_config.json", "config.json")]
    first, last = special_tokens_around_text(vocabulary)
    bos_candidates = [first, vocabulary.special_token("bos"), *(config.bos_token_id for config in configs)]
    listed = next((config.eos_token_id for config in configs if config.eos_token_id is not None), [])
    eog_tokens = [last, vocabulary.special_token("eos"), *(listed if isinstance(listed, list) else [listed])]
    return (
        vocabulary.metadata(
            "llama" if model.byte_fallback else "gpt2",
            bos=next((token for token in bos_candidates if token is not None and 0 <= token < size), None),
            unknown=vocabulary.special_token("unk"),
            padding=vocabulary.special_token("pad"),
        )
        | {"tokenizer.ggml.add_bos_token": first is not None, "tokenizer.ggml.add_eos_token": last is not None}
        | splitting
        | _eog_metadata(vocabulary, [token for token in eog_tokens if token is not None and 0 <= token < size])
        | _chat_templates(source, vocabulary.configs[0])
    )


def _describe(step: Step) -> str:
    """Return a pre-tokenizer step's name in the keys of `_PRE_TOKENIZERS`."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
    return str(step)


def _byte_level(spec: Tokenizer, merges: list[str]) -> Metadata:
    steps = tuple(_describe(step) for step in flatten_steps(spec.pre_tokenizer))
    name = _PRE_TOKENIZERS.get((steps, spec.model.ignore_merges))
    if name is None:
        raise HandOverError(f"its pre-tokenizer is not a known one ({', '.join(steps) or 'it has none'})")
    if step_types(spec.normalizer) not in ([], ["NFC"]):
        raise HandOverError(f"its tokenizer normalizes text with {', '.join(step_types(spec.normalizer))}")
    if not merges:
        raise UnsupportedError("its BPE tokenizer has no merges")
    return {
        "tokenizer.ggml.pre": name,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.normalizer.nfc": bool(step_types(spec.normalizer)),
        "tokenizer.ggml.clean_spaces": False,
    }


def _sentencepiece(vocabulary: Vocabulary, merges: list[str]) -> Metadata:
    """Derive SentencePiece scores from the merges, and set the types of the byte and unknown tokens.

    llama.cpp joins any two pieces that make a token, best score first, so a token's score is minus its merge's rank.
    """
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


def _prepends_space(spec: Tokenizer) -> bool:
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    match flatten_steps(spec.normalizer), flatten_steps(spec.pre_tokenizer):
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


def _eog_metadata(vocabulary: Vocabulary, eog_tokens: list[int]) -> Metadata:
    if not eog_tokens:
        raise UnsupportedError("neither its tokenizer_config.json nor its generation_config.json names an EOS token")
    eos, *rest = dict.fromkeys(eog_tokens)
    others = [token for token in rest if vocabulary.tokens[token] not in _KNOWN_EOG_TEXTS]
    if len(others) > len(_EXTRA_EOG_KEYS):
        raise UnsupportedError(f"it has more end-of-generation tokens than a GGUF can name: {[eos, *rest]}")
    return {"tokenizer.ggml.eos_token_id": eos} | dict(zip(_EXTRA_EOG_KEYS, others, strict=False))


def _chat_templates(source: Source, config: TokenizerConfig) -> Metadata:
    """Collect the chat templates. Jinja files win over tokenizer_config.json, as in transformers."""
    templates = {
        found[1] or "default": source.fetch(file).read_text("utf-8-sig")
        for file in source.files
        if (found := re.fullmatch(r"(?:chat_template|additional_chat_templates/(.+))\.jinja", file))
    }
    if not (templates or config.chat_template) and "chat_template.json" in source.files:
        config = read_settings(source, "chat_template.json", TokenizerConfig)
    if not templates and isinstance(config.chat_template, str):
        templates = {"default": config.chat_template}
    elif not templates and isinstance(config.chat_template, list):
        templates = {named.name: named.template for named in config.chat_template}
    return {
        "tokenizer.chat_template" + ("" if name == "default" else f".{name}"): text for name, text in templates.items()
    }
