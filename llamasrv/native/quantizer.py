"""llama.cpp's quantizer."""

from __future__ import annotations

import os

from llamasrv.errors import ModelError
from llamasrv.native import _log, machine, raw

_PREFIX = "LLAMA_FTYPE_MOSTLY_"
QUANTIZATIONS: dict[str, int] = {n.removeprefix(_PREFIX): v for n, v in vars(raw).items() if n.startswith(_PREFIX)}


def quantize(source: str | os.PathLike[str], target: str | os.PathLike[str], kind: str) -> None:
    """Write the F32, F16 or BF16 GGUF `source` again as `kind`, such as `"Q4_K_M"`."""
    if kind.upper() not in QUANTIZATIONS:
        raise ModelError(f"Unknown quantization {kind!r}. Choose from: {', '.join(QUANTIZATIONS)}.")
    params = raw.llama_model_quantize_default_params()
    params.ftype = QUANTIZATIONS[kind.upper()]
    params.nthread = machine.default_threads()
    with _log.captured_errors() as errors:
        status = raw.llama_model_quantize(os.fsencode(source), os.fsencode(target), params)
    if status != 0:
        raise ModelError(f"Cannot quantize to {kind}: {_log.reason(errors)}")
