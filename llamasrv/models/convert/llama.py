"""The Llama architecture."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

from llamasrv.models.convert.bpe import bpe_metadata
from llamasrv.models.convert.checkpoint import CheckpointWeights, Floats, HandOverError, Metadata, Tensor, read_settings
from llamasrv.models.sources import Source


class _Rope(BaseModel):
    rope_type: Literal["default", "linear", "llama3", "yarn"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192


class _Config(BaseModel):
    """config.json, with the defaults of transformers."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None  # Since transformers 5, this holds both of the above.


class Llama:
    """Maps a Llama checkpoint to GGUF metadata and tensors."""

    name = "llama"

    def __init__(self, source: Source) -> None:
        self._config = config = read_settings(source, "config.json", _Config)
        self._head_size = config.head_dim or config.hidden_size // config.num_attention_heads
        self._kv_heads = config.num_key_value_heads or config.num_attention_heads
        self._rope = config.rope_scaling or config.rope_parameters or _Rope.model_validate({})
        if self._rope.rope_type == "yarn":
            raise HandOverError("it scales RoPE with YaRN")
        self._theta = self._rope.rope_theta or config.rope_theta
        self.metadata: Metadata = {
            "llama.vocab_size": config.vocab_size,
            "llama.context_length": config.max_position_embeddings,
            "llama.embedding_length": config.hidden_size,
            "llama.feed_forward_length": config.intermediate_size,
            "llama.block_count": config.num_hidden_layers,
            "llama.attention.head_count": config.num_attention_heads,
            "llama.attention.head_count_kv": self._kv_heads,
            "llama.attention.key_length": self._head_size,
            "llama.attention.value_length": self._head_size,
            "llama.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            "llama.rope.dimension_count": self._head_size,
            "llama.rope.freq_base": self._theta,
        }
        if self._rope.rope_type == "linear":
            self.metadata |= {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": self._rope.factor}
        self.metadata |= bpe_metadata(source, config.vocab_size)

    def tensors(self, weights: CheckpointWeights) -> Iterator[Tensor]:
        """Yield the GGUF's tensors, checking the checkpoint's names and shapes."""
        config = self._config
        yield weights.copy("token_embd.weight", "model.embed_tokens.weight", config.vocab_size, config.hidden_size)
        if self._rope.rope_type == "llama3":
            factors = self._rope_factors()
            yield Tensor("rope_freqs.weight", factors.shape, lambda: iter([factors]))
        for layer in range(config.num_hidden_layers):
            yield from self._layer(weights, f"blk.{layer}", f"model.layers.{layer}")
        yield weights.copy("output_norm.weight", "model.norm.weight", config.hidden_size)
        if not config.tie_word_embeddings:  # Without this tensor, llama.cpp uses the embeddings.
            yield weights.copy("output.weight", "lm_head.weight", config.vocab_size, config.hidden_size)
        weights.finish("lm_head.weight", "rotary_emb.inv_freq")

    def _layer(self, weights: CheckpointWeights, block: str, layer: str) -> Iterator[Tensor]:
        config = self._config
        width, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_attention_heads * self._head_size, self._kv_heads * self._head_size
        yield weights.copy(f"{block}.attn_norm.weight", f"{layer}.input_layernorm.weight", width)
        yield weights.copy(f"{block}.ffn_norm.weight", f"{layer}.post_attention_layernorm.weight", width)
        for target, name, rows, columns, has_bias in (
            ("attn_q", "self_attn.q_proj", queries, width, config.attention_bias),
            ("attn_k", "self_attn.k_proj", keys, width, config.attention_bias),
            ("attn_v", "self_attn.v_proj", keys, width, config.attention_bias),
            ("attn_output", "self_attn.o_proj", width, queries, config.attention_bias),
            ("ffn_gate", "mlp.gate_proj", inner, width, config.mlp_bias),
            ("ffn_up", "mlp.up_proj", inner, width, config.mlp_bias),
            ("ffn_down", "mlp.down_proj", width, inner, config.mlp_bias),
        ):
            copy = partial(self._permute_for_rope, weights) if target in ("attn_q", "attn_k") else weights.copy
            yield copy(f"{block}.{target}.weight", f"{layer}.{name}.weight", rows, columns)
            if has_bias:
                yield copy(f"{block}.{target}.bias", f"{layer}.{name}.bias", rows)

    def _permute_for_rope(self, weights: CheckpointWeights, target: str, name: str, *shape: int) -> Tensor:
        """Interleave the two halves of each head's rows.

        RoPE pairs row i with row i + half in transformers, but with its neighbour in llama.cpp.
        """
        stored, size = weights.take(name, *shape), self._head_size

        def blocks() -> Iterator[Floats]:
            for heads in stored.blocks(rows_multiple=size):
                yield heads.reshape(-1, 2, size // 2, *shape[1:]).swapaxes(1, 2).reshape(heads.shape)

        return Tensor(target, shape, blocks)

    def _rope_factors(self) -> Floats:
        """Return Llama 3.1's divisor for each RoPE frequency: 1 for high, `factor` for low, a blend between."""
        rope = self._rope
        frequencies = self._theta ** -(np.arange(0, self._head_size, 2) / self._head_size)
        turns = frequencies * rope.original_max_position_embeddings / (2 * math.pi)
        scales = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
        return np.asarray(1 / scales, np.float32)
