"""Asks a device how it computes attention over a KV cache that several sequences share."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

import numpy as np

from llamasrv.native import raw
from llamasrv.native.devices.machine import Gpu
from llamasrv.native.kernels.graph import Graph

HEAD_SIZE, HEADS, KV_HEADS, CELLS = 128, 8, 2, 256


def is_per_sequence(gpus: Iterable[Gpu], flash_attn: bool | None) -> bool:
    """Return whether attention keeps to each sequence's own cells on all of `gpus`, given the `flash_attn` option."""
    return flash_attn is not False and all(map(has_per_sequence_attention, gpus))


def has_per_sequence_attention(gpu: Gpu) -> bool:
    """Return whether its flash attention reads only a sequence's own cells, and not all that are in use."""
    # An RPC worker's device claims every operation.
    return gpu.backend != "RPC" and _supports_row_lists(gpu.address)


@cache
def _supports_row_lists(device: int) -> bool:
    with Graph() as graph:
        node = graph.node(
            raw.ggml_flash_attn_ext_rows,
            graph.random(raw.GGML_TYPE_F32, (HEAD_SIZE, 1, HEADS)),
            graph.random(raw.GGML_TYPE_F16, (HEAD_SIZE, CELLS, KV_HEADS)),
            graph.random(raw.GGML_TYPE_F16, (HEAD_SIZE, CELLS, KV_HEADS)),
            graph.tensor(np.zeros(CELLS, np.float16), raw.GGML_TYPE_F16, (CELLS, 1)),
            graph.tensor(np.arange(CELLS, dtype=np.int32), raw.GGML_TYPE_I32, (CELLS,)),
            HEAD_SIZE**-0.5,  # scale
            0.0,  # max_bias
            0.0,  # logit_softcap
        )
        return raw.ggml_backend_dev_supports_op(device, node)
