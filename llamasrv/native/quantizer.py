"""llama.cpp's quantizer."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence

from llamasrv.errors import ModelError
from llamasrv.native import raw
from llamasrv.native.devices import machine
from llamasrv.native.runtime import logs

_PREFIX = "LLAMA_FTYPE_MOSTLY_"
QUANTIZATIONS: dict[str, int] = {n.removeprefix(_PREFIX): v for n, v in vars(raw).items() if n.startswith(_PREFIX)}


def file_type_name(metadata: Mapping[str, str]) -> str:
    """Return the quantization that a GGUF's metadata states, such as Q4_K_M."""
    names = {str(number): name for name, number in QUANTIZATIONS.items()} | {str(raw.LLAMA_FTYPE_ALL_F32): "F32"}
    return names.get(metadata.get("general.file_type", ""), "unknown")


def quantize(source: str | os.PathLike[str], target: str | os.PathLike[str], kind: str) -> None:
    """Write the F32, F16 or BF16 GGUF `source` again as `kind`, such as `"Q4_K_M"`."""
    if kind.upper() not in QUANTIZATIONS:
        raise ModelError(f"Unknown quantization {kind!r}. Choose from: {', '.join(QUANTIZATIONS)}.")
    rewrite(source, target, f"quantize to {kind}", ftype=QUANTIZATIONS[kind.upper()])


def drop_layers(source: str | os.PathLike[str], target: str | os.PathLike[str], layers: Sequence[int]) -> None:
    """Copy a GGUF without `layers`."""
    listed = (ctypes.c_int32 * (len(layers) + 1))(*layers, -1)
    rewrite(source, target, "drop layers", only_copy=True, prune_layers=listed)


def rewrite(source: str | os.PathLike[str], target: str | os.PathLike[str], purpose: str, **settings: object) -> None:
    """Call `llama_model_quantize` with `settings` as its parameters. `purpose` words the error."""
    params = raw.llama_model_quantize_default_params()
    params.nthread = machine.default_threads()
    for name, value in settings.items():
        setattr(params, name, value)
    with logs.captured_errors() as errors:
        status = raw.llama_model_quantize(os.fsencode(source), os.fsencode(target), params)
    if status != 0:
        raise ModelError(f"Cannot {purpose}: {logs.reason(errors)}")
