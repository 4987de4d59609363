"""The `override_kv` option: values that replace a GGUF's metadata as it loads.

A checked value is text in llama.cpp's own syntax, `TYPE:VALUE`, so that it prints as the flag that sets it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import Any

from llamasrv._options import as_text
from llamasrv.errors import ModelError
from llamasrv.native import raw
from llamasrv.native.runtime import logs

# The size of llama.cpp's buffers for a key and for a string, less the terminator.
MAX_BYTES = 127
_TYPES = {"bool": bool, "int": int, "float": float, "str": str}
_FIELDS = {"bool": "val_bool", "int": "val_i64", "float": "val_f64", "str": "val_str"}
# llama.cpp does not read these, and llamasrv does.
_OWN_KEYS = ("general.sampling.", "tokenizer.chat_template")
_USED = re.compile(r"Using metadata override \( *\w+\) '(.*?)' = ")
_MISTYPED = re.compile(r"Bad metadata override type for key '(.*)', expected (\w+) but got (\w+)")


def parse(given: Any) -> Any:
    """Return `KEY=TYPE:VALUE,...`, a list of such items, or a dictionary of plain values, as `{KEY: "TYPE:VALUE"}`."""
    if isinstance(given, str):
        # A comma that no key follows belongs to a string.
        given = re.split(r",(?=\s*[^\s,=]+=)", as_text(given))
    if isinstance(given, list | tuple) and all(isinstance(item, str) for item in given):
        given = dict(map(_split_item, given))
    if not isinstance(given, Mapping):
        return given
    overrides = {key: _typed(key, value) for key, value in _flatten(given)}
    for key, typed in overrides.items():
        _check(key, typed)
    return overrides


def as_array(overrides: Iterable[tuple[str, str]]) -> Any:
    """Return llama.cpp's array of checked overrides, which ends with an empty key. The first of a key counts."""
    items = list(overrides)
    array = (raw.llama_model_kv_override * (len(items) + 1))()
    for entry, (key, typed) in zip(array, items, strict=False):
        kind = typed.partition(":")[0]
        entry.key, entry.tag = key.encode(), getattr(raw, f"LLAMA_KV_OVERRIDE_TYPE_{kind.upper()}")
        setattr(entry, _FIELDS[kind], _value(typed))
    return array


def as_metadata(overrides: Mapping[str, str]) -> dict[str, str]:
    """Return checked overrides as llama.cpp prints metadata. It reports the file's own values, whatever it uses."""
    return {key: typed.partition(":")[2] for key, typed in overrides.items()}


def find_mistyped(log: Iterable[str]) -> str | None:
    """Describe an override of the wrong type in a load's log, or return None. llama.cpp carries on without it."""
    found = next(filter(None, map(_MISTYPED.search, log)), None)
    return f"override_kv gives {found[1]} the type {found[3]}, and it must be {found[2]}." if found else None


def warn_of_unused(overrides: Iterable[str], log: Iterable[str], stored: Container[str]) -> None:
    """Log each override that a load's log does not name, and that replaces none of the file's `stored` values."""
    used = {found[1] for line in log if (found := _USED.search(line))}
    for key in overrides:
        if key not in used and key not in stored and not key.startswith(_OWN_KEYS):
            logs.logger.warning("override_kv has no effect on %s: this model reads no single value of that name.", key)


def _split_item(item: str) -> tuple[str, str]:
    key, _, typed = item.partition("=")
    if not _is_typed(typed):
        raise ValueError(f"{item[:200]!r} is not KEY=TYPE:VALUE, with a TYPE of int, float, bool or str.")
    return key.strip(), typed


def _flatten(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the items of nested tables under dotted keys, which TOML splits unless they are quoted."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_typed(text: str) -> bool:
    return text.startswith(tuple(f"{kind}:" for kind in _TYPES))


def _typed(key: str, value: Any) -> str:
    """Return a plain or a typed value as `TYPE:VALUE`, in one spelling."""
    if isinstance(value, str) and _is_typed(value):
        if value.startswith("str:"):
            return value
        try:
            value = _value(value)
        except (ValueError, KeyError):
            raise ValueError(f"{key} cannot be {value[:200]!r}: write as in int:4, float:0.5 or bool:true.") from None
    for name, kind in _TYPES.items():
        if isinstance(value, kind):
            return f"{name}:{str(value).lower() if kind is bool else kind(value)}"
    raise ValueError(f"{key} must be an integer, a float, a boolean or a string, not {type(value).__name__}.")


def _value(typed: str) -> int | float | bytes:
    kind, _, text = typed.partition(":")
    if kind == "bool":
        return {"true": True, "false": False}[text.strip().lower()]
    if kind == "str":
        return text.encode()
    return int(text) if kind == "int" else float(text)


def _check(key: str, typed: str) -> None:
    value = _value(typed)
    if not key or "\0" in key or len(key.encode()) > MAX_BYTES:
        raise ValueError(f"{key[:200]!r} is not a key: one has 1 to {MAX_BYTES} bytes of text.")
    if isinstance(value, bytes):
        if b"\0" in value or len(value) > MAX_BYTES:
            raise ValueError(f"{key} may have up to {MAX_BYTES} bytes of text. For a template, use chat_template.")
    elif not (math.isfinite(value) if isinstance(value, float) else -(2**63) <= value < 2**63):
        raise ValueError(f"{key} must be a finite number that fits in 64 bits.")


def blamed(error: ModelError, given: Collection[object]) -> ModelError:
    """Return the error of a load, with advice if any overrides were `given`."""
    return ModelError(f"{error} (override_kv may be the cause: try without it.)") if given else error
