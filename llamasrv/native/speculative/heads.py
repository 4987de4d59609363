"""Draft heads, which predict tokens from the target's hidden states: their kinds, and the states that they read."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

import numpy as np

from llamasrv.errors import DecodeError, ModelError
from llamasrv.native import raw
from llamasrv.native.context import Context, Floats
from llamasrv.native.model import Model
from llamasrv.native.weights import Weights

# llama.cpp has an MTP graph for these architectures. Others with MTP weights would run their trunk in its place.
MTP_ARCHITECTURES = frozenset(
    "bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 deepseek41 glm-dsa glm4moe glm5-next hy_v3 mellum mimo2 "  # noqa: SIM905
    "nemotron_h_moe qwen35 qwen35moe qwen3next qwen4exp step35 xing4_0".split()
)
# A file of one of these architectures holds a head alone.
HEAD_ARCHITECTURES = ("eagle3", "dflash", "gemma4-assistant")
DEFAULT_DFLASH_BLOCK = 16


class HeadKind(Enum):
    MTP = "MTP"
    EAGLE3 = "EAGLE-3"
    DFLASH = "DFlash"


class ModelWithMtp(Model):
    """A model whose multi-token prediction (MTP) layers are loaded too. Its file must have them."""

    _loads_mtp = True


def head_kind(head: Weights) -> HeadKind:
    """Return the kind of a head that has a file of its own. Raises for one that cannot run."""
    if head.architecture == "eagle3":
        return HeadKind.EAGLE3
    if head.architecture == "dflash":
        if raw.llama_model_dflash_variant(head._handle) != raw.LLAMA_DFLASH_VARIANT_DFLASH:
            raise ModelError("it is a DSpark, DFlash2 or LiliCorr drafter, and llamasrv runs only plain DFlash.")
        return HeadKind.DFLASH
    if head.architecture not in (*MTP_ARCHITECTURES, *HEAD_ARCHITECTURES):
        raise ModelError(f"llama.cpp cannot run the MTP layers of {head.architecture}.")
    return HeadKind.MTP


def mask_token(model: Weights) -> int:
    """Return the token that stands for one still to be predicted."""
    if (token := raw.llama_vocab_mask(model.vocab._handle)) == raw.LLAMA_TOKEN_NULL:
        raise ModelError(f"{model.path.name} names no mask token (tokenizer.ggml.mask_token_id). Convert it again.")
    return token


class HiddenStates:
    """Makes a target context output, for every token of each batch, the hidden states that a head reads."""

    def __init__(self, target: Context, head: Weights, kind: HeadKind) -> None:
        self._target = target
        model = target.model
        address = raw.llama_model_target_layer_ids(head._handle)
        layers = [address[index] for index in range(raw.llama_model_target_layer_ids_n(head._handle))]
        if not all(0 <= layer <= model.n_layer for layer in layers):
            raise ModelError(f"it reads layers {layers}, and {model.path.name} has {model.n_layer}.")
        last_is_final = kind is not HeadKind.DFLASH
        self._layers: Sequence[int | None] = [
            None if last_is_final and layer == model.n_layer else layer for layer in layers or [model.n_layer]
        ]
        """The layers whose inputs are read. None stands for the final state, which an MTP head reads."""
        self._layer_width = raw.llama_model_n_embd(model._handle)
        expected = int(head.metadata.get("eagle3.target_hidden_size", head.n_embd))
        if expected != (width := model.n_embd if kind is HeadKind.MTP else self._layer_width):
            raise ModelError(f"it reads states of {expected} values, and those of {model.path.name} have {width}.")

    def enable(self, is_enabled: bool = True) -> None:
        for layer in self._layers:
            if layer is None:
                raw.llama_set_embeddings_nextn(self._target._handle, is_enabled, False)
            else:
                raw.llama_set_embeddings_layer_inp(self._target._handle, layer, is_enabled)

    def read(self, start: int, stop: int) -> Floats:
        """Return a copy of the states of the tokens from `start` to `stop` of the last batch, a row for each."""
        handle, parts = self._target._handle, []
        for layer in self._layers:
            if layer is None:
                pointer, width = raw.llama_get_embeddings_nextn(handle), self._target.model.n_embd
            else:
                pointer, width = raw.llama_get_embeddings_layer_inp(handle, layer), self._layer_width
            if not pointer:
                raise DecodeError("The target gave no hidden states.")
            parts.append(np.ctypeslib.as_array(pointer, (self._target.n_batch, width))[start:stop])
        return np.concatenate(parts, axis=1)
