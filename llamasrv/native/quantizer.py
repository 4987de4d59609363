"""llama.cpp's quantizer."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence

from llamasrv.errors import ModelError
from llamasrv.native import _log, machine, raw

_PREFIX = "LLAMA_FTYPE_MOSTLY_"
QUANTIZATIONS: dict[str, int] = {n.removeprefix(_PREFIX): v for n, v in vars(raw).items() if n.startswith(_PREFIX)}


def quantize(source: str | os.PathLike[str], target: str | os.PathLike[str], kind: str) -> None:
    """Write the F32, F16 or BF16 GGUF `source` again as `kind`, such as `"Q4_K_M"`."""
    if kind.upper() not in QUANTIZATIONS:
        raise ModelError(f"Unknown quantization {kind!r}. Choose from: {', '.join(QUANTIZATIONS)}.")
    _rewrite(source, target, f"quantize to {kind}", ftype=QUANTIZATIONS[kind.upper()])


def drop_layers(source: str | os.PathLike[str], target: str | os.PathLike[str], layers: Sequence[int]) -> None:
    """Copy a GGUF without `layers`."""
    listed = (ctypes.c_int32 * (len(layers) + 1))(*layers, -1)
    _rewrite(source, target, "drop layers", only_copy=True, prune_layers=listed)


def _rewrite(source: str | os.PathLike[str], target: str | os.PathLike[str], purpose: str, **settings: object) -> None:
    params = raw.llama_model_quantize_default_params()
    params.nthread = machine.default_threads()
    for name, value in settings.items():
        setattr(params, name, value)
    with _log.captured_errors() as errors:
        status = raw.llama_model_quantize(os.fsencode(source), os.fsencode(target), params)
    if status != 0:
        raise ModelError(f"Cannot {purpose}: {_log.reason(errors)}")
