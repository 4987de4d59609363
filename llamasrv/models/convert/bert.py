"""The BERT architecture: sentence-transformers embedding models, and cross-encoders as rerankers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from gguf import PoolingType, TokenType
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, RootModel

from llamasrv.models.convert.checkpoint import (
    CheckpointWeights,
    Floats,
    Metadata,
    Tensor,
    UnsupportedError,
    read_settings,
)
from llamasrv.models.convert.wordpiece import wordpiece_metadata
from llamasrv.models.pairs import SECOND_SEGMENT_KEY
from llamasrv.models.sources import Source

_POOLINGS = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class _Config(BaseModel):
    """config.json, with the defaults of transformers."""

    architectures: list[str] = Field(default_factory=list)
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    id2label: dict[int, str] = Field(default_factory=lambda: {0: "LABEL_0", 1: "LABEL_1"})


class _Module(BaseModel):
    path: str
    type: str


class Bert:
    """Maps a BERT checkpoint to GGUF metadata and tensors."""

    name = "bert"

    def __init__(self, source: Source) -> None:
        self._config = config = read_settings(source, "config.json", _Config)
        self._is_reranker = "BertForSequenceClassification" in config.architectures
        self._has_segment_rows = self._is_reranker and config.type_vocab_size > 1
        if self._is_reranker and len(config.id2label) != 1:
            raise UnsupportedError(
                f"it is a BERT classifier with {len(config.id2label)} labels, and a reranker has one"
            )
        self.metadata: Metadata = {
            "bert.context_length": config.max_position_embeddings,
            "bert.embedding_length": config.hidden_size,
            "bert.feed_forward_length": config.intermediate_size,
            "bert.block_count": config.num_hidden_layers,
            "bert.attention.head_count": config.num_attention_heads,
            "bert.attention.layer_norm_epsilon": config.layer_norm_eps,
            "bert.attention.causal": False,
            "bert.pooling_type": int(PoolingType.RANK if self._is_reranker else _pooling(source)),
            "tokenizer.ggml.token_type_count": config.type_vocab_size,
        } | wordpiece_metadata(source, config.vocab_size)
        if self._is_reranker:
            self.metadata["bert.classifier.output_labels"] = list(config.id2label.values())
        if self._has_segment_rows:
            # Brackets split words, so no text can ever be tokenized to these.
            self.metadata["tokenizer.ggml.tokens"] += [f"[B{token}]" for token in range(config.vocab_size)]
            self.metadata["tokenizer.ggml.token_type"] += [int(TokenType.UNUSED)] * config.vocab_size
            self.metadata[SECOND_SEGMENT_KEY] = config.vocab_size

    def tensors(self, weights: CheckpointWeights) -> Iterator[Tensor]:
        """Yield the GGUF's tensors, checking the checkpoint's names and shapes."""
        config = self._config
        width, inner = config.hidden_size, config.intermediate_size
        weights.remaining = {_canonical_name(name): stored for name, stored in weights.remaining.items()}
        yield from self._embeddings(weights)
        yield from _with_bias(weights, "token_embd_norm", "embeddings.LayerNorm", width)
        for layer in range(config.num_hidden_layers):
            for target, name, shape in (
                ("attn_q", "attention.self.query", (width, width)),
                ("attn_k", "attention.self.key", (width, width)),
                ("attn_v", "attention.self.value", (width, width)),
                ("attn_output", "attention.output.dense", (width, width)),
                ("attn_output_norm", "attention.output.LayerNorm", (width,)),
                ("ffn_up", "intermediate.dense", (inner, width)),
                ("ffn_down", "output.dense", (width, inner)),
                ("layer_output_norm", "output.LayerNorm", (width,)),
            ):
                yield from _with_bias(weights, f"blk.{layer}.{target}", f"encoder.layer.{layer}.{name}", *shape)
        if self._is_reranker:
            yield from _with_bias(weights, "cls", "pooler.dense", width, width, keep_f32=True)
            yield from _with_bias(weights, "cls.output", "classifier", 1, width, keep_f32=True)
        weights.finish("position_ids", "pooler.", "cls.predictions.", "cls.seq_relationship.")

    def _embeddings(self, weights: CheckpointWeights) -> Iterator[Tensor]:
        config = self._config
        width = config.hidden_size
        words = weights.take("embeddings.word_embeddings.weight", config.vocab_size, width)
        types = weights.take("embeddings.token_type_embeddings.weight", config.type_vocab_size, width)

        def both_segments() -> Iterator[Floats]:
            # A cross-encoder tells the document from the query by its token type, but llama.cpp always adds
            # type 0. So each word gets a second row, which has the difference between the types built in.
            first, second = next(types.blocks())[:2]
            yield from words.blocks()
            yield from (rows + (second - first) for rows in words.blocks())

        if self._has_segment_rows:
            yield Tensor("token_embd.weight", (2 * config.vocab_size, width), both_segments)
        else:
            yield Tensor("token_embd.weight", words.shape, words.blocks)
        yield Tensor("token_types.weight", types.shape, types.blocks, keep_f32=True)
        positions = (config.max_position_embeddings, width)
        yield weights.copy("position_embd.weight", "embeddings.position_embeddings.weight", *positions, keep_f32=True)


def _canonical_name(name: str) -> str:
    """Drop the `bert.` prefix, and rename the old `gamma` and `beta` to `weight` and `bias`."""
    return name.removeprefix("bert.").replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _with_bias(
    weights: CheckpointWeights, target: str, name: str, *shape: int, keep_f32: bool = False
) -> Iterator[Tensor]:
    yield weights.copy(f"{target}.weight", f"{name}.weight", *shape, keep_f32=keep_f32)
    yield weights.copy(f"{target}.bias", f"{name}.bias", shape[0])


def _pooling(source: Source) -> PoolingType:
    """Return the pooling that sentence-transformers saved. A bare BERT has none, so its user must choose."""
    if "modules.json" not in source.files:
        return PoolingType.NONE
    pooling = PoolingType.NONE
    for module in read_settings(source, "modules.json", RootModel[list[_Module]]).root:
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling":
            file = f"{module.path}/config.json"
            saved = read_settings(source, file, RootModel[dict[str, Any]]).root
            flags = [
                key.removeprefix("pooling_mode_") for key in saved if key.startswith("pooling_mode_") and saved[key]
            ]
            mode = str(saved.get("pooling_mode") or "+".join(flags))
            if mode not in _POOLINGS:
                raise UnsupportedError(f"{file} gives the pooling {mode or 'nothing'}, not one of mean, cls and last")
            pooling = _POOLINGS[mode]
        elif kind not in ("Transformer", "Normalize"):
            raise UnsupportedError(f"it has a sentence-transformers module of type {kind}")
    return pooling
