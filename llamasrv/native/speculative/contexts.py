"""The contexts of speculative decoding: the target's, which can take draft tokens back, and a drafter's."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np

from llamasrv.errors import DecodeError
from llamasrv.native import raw
from llamasrv.native.batch import MAX_POSITIONS
from llamasrv.native.context import Context, ContextOptions, Floats
from llamasrv.native.kernels.weight_copies import WeightCopies
from llamasrv.native.weights import Weights

_FLOATS = ctypes.POINTER(ctypes.c_float)
# A batch of drafts has at most this many rows of logits.
DRAFT_OUTPUTS = 64


def usable_rollback(wanted: int, params: Any) -> int:
    """Return `n_rs_seq`. llama.cpp asserts that a batch is larger than the tokens that it has to keep together."""
    return max(0, min(wanted, int(params.n_ubatch) - 2))


class TargetContext(Context):
    """A context whose recurrent layers keep their state after each of a chunk's last tokens, if they can."""

    def __init__(
        self,
        model: Weights,
        max_rollback: int,
        copies: WeightCopies | None = None,
        has_spare: bool = False,
        **options: Unpack[ContextOptions],
    ) -> None:
        """With `has_spare`, the last of `n_seq` is left to `StateBlocks`."""
        self._max_rollback, self.weight_copies = max_rollback, copies
        self._dependencies = (copies._handle,) if copies else ()
        super().__init__(model, **options)
        self.n_seq -= has_spare

    def _adjust(self, params: Any) -> None:
        params.n_rs_seq = usable_rollback(self._max_rollback, params)


class DraftInput(NamedTuple):
    """One sequence's part of a drafter's batch: tokens, hidden states, or pairs of them."""

    seq: int
    position: int
    tokens: Sequence[int] = ()
    states: Sequence[Floats] = ()
    n_outputs: int = 0

    @property
    def size(self) -> int:
        return len(self.tokens) or len(self.states)


class DraftContext(Context):
    """The context of a draft model or a draft head. Its sequence ids are the target's.

    A sequence may start at any position. Its results only decide what is drafted, so they need not be exact.
    """

    _may_have_encoder = True

    def __init__(self, model: Weights, target: Context, *, is_mtp: bool, **options: Unpack[ContextOptions]) -> None:
        self._target = target._handle
        self._dependencies = (self._target,)  # Its graphs may read the target's weights and KV cache.
        self._is_mtp = is_mtp
        super().__init__(model, **options)
        self.shares_cache = is_mtp and bool(raw.llama_get_ctx_other(self._handle))
        """Whether it attends to the target's KV cache, and has none of its own."""
        self.is_on_gpu = bool(model.gpus)
        self._set_state = raw.llama_batch_ext_set_embd_state if is_mtp else raw.llama_batch_ext_set_embd_token

    def _adjust(self, params: Any) -> None:
        params.ctx_type = raw.LLAMA_CONTEXT_TYPE_MTP if self._is_mtp else raw.LLAMA_CONTEXT_TYPE_DEFAULT
        params.ctx_other = self._target._as_parameter_
        del self._target  # From here on its handle holds the target, and closing releases both.

    def output_states(self) -> None:
        """Make each output keep its hidden state, for `state`."""
        raw.llama_set_embeddings_nextn(self._handle, True, True)

    def attend_both_ways(self) -> None:
        """Let each token of a batch see the later ones too."""
        raw.llama_set_causal_attn(self._handle, False)

    def run(self, inputs: Sequence[DraftInput]) -> list[range]:
        """Run one forward pass, and return the batch indices of each input's outputs."""
        outputs = self._fill(inputs)
        self._process([index for indices in outputs for index in indices])
        self.synchronize()
        return outputs

    def encode(self, states: Sequence[Floats]) -> list[Floats]:
        """Return what the model's encoder makes of each of the target's hidden states."""
        encoded: list[Floats] = []
        for start in range(0, len(states), self.n_outputs):
            part = states[start : start + self.n_outputs]
            # The encoder reads no positions, but llama.cpp checks them against the sequence's.
            [indices] = self._fill([DraftInput(0, self.length(0), states=part, n_outputs=len(part))])
            if status := raw.llama_process(self._handle, raw.LLAMA_PROCESS_TYPE_ENCODE, self._native_batch):
                raise DecodeError(f"The drafter's encoder failed with status {status}.")
            self.synchronize()
            encoded += map(self.state, indices)
        return encoded

    def state(self, index: int) -> Floats:
        """Return a copy of the hidden state of the output at `index` of the last batch."""
        pointer = raw.llama_get_embeddings_nextn_ith(self._handle, index)
        if not pointer:
            raise DecodeError("The drafter gave no hidden state.")
        return np.ctypeslib.as_array(pointer, (self.model.n_embd,)).copy()

    def remove_from(self, seq: int, position: int) -> None:
        """Remove a sequence's cells from `position` on, or all of them if llama.cpp cannot."""
        _alive = self._checked(seq)
        if not raw.llama_memory_seq_rm(self._memory, seq, position, -1):
            raw.llama_memory_seq_rm(self._memory, seq, -1, -1)

    def _fill(self, inputs: Sequence[DraftInput]) -> list[range]:
        batch, position, outputs, index = self._native_batch, (ctypes.c_int32 * MAX_POSITIONS)(), [], -1
        raw.llama_batch_ext_clear(batch)
        for part in inputs:
            for offset in range(part.size):
                index = self._add(part, offset)
                position[:3] = [part.position + offset] * 3  # Time, row and column, as M-RoPE has them for text.
                raw.llama_batch_ext_set_pos(batch, index, position)
            outputs.append(range(index + 1 - part.n_outputs, index + 1))
            for output in outputs[-1]:
                raw.llama_batch_ext_set_output_logits(batch, output, True)
        batch.size = index + 1
        return outputs

    def _add(self, part: DraftInput, offset: int) -> int:
        """Add one token or hidden state of `part` to the batch, and return its index."""
        batch, state = self._native_batch, None
        if part.states:
            state = raw.llama_embd(part.states[offset].ctypes.data_as(_FLOATS), 1, part.states[offset].size)
        if part.tokens:
            index = raw.llama_batch_ext_add_token(batch, part.seq, part.tokens[offset])
            is_added = index >= 0 and (state is None or self._set_state(batch, index, state))
        else:
            index = raw.llama_batch_ext_add_embd(batch, part.seq, state)
            is_added = index >= 0
        if not is_added:
            raise DecodeError("The drafter takes other tokens or hidden states than the target gives.")
        return index
