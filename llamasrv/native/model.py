"""A loaded model, from which contexts are created."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from llamasrv._options import only
from llamasrv.native.context import Context, ContextOptions
from llamasrv.native.weights import ModelOptions, Weights


class Model(Weights):
    """The weights and vocabulary of a GGUF file. For a split model, give the first part."""

    def context(self, **options: Unpack[ContextOptions]) -> Context:
        """Create a context: a new KV cache to decode with."""
        return Context(self, **options)


def model_options(options: Mapping[str, Any]) -> ModelOptions:
    """Return the `ModelOptions` among those for a model and its context. llama.cpp's kernels get their repacking."""
    chosen = only(ModelOptions, options)
    if chosen.get("repack") is None and not options.get("own_kernels", True):
        chosen["repack"] = True
    return chosen
