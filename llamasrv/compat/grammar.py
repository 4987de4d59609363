"""A replacement for llama-cpp-python's `LlamaGrammar`."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from llamasrv import Gbnf, JsonSchema
from llamasrv.errors import RequestError


@dataclass(frozen=True)
class LlamaGrammar:
    """A GBNF grammar or a JSON Schema. It is compiled and validated by the first call that uses it."""

    output: Gbnf | JsonSchema

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> Self:
        return cls(Gbnf(grammar))

    @classmethod
    def from_file(cls, file: str | os.PathLike[str], verbose: bool = True) -> Self:
        try:
            return cls(Gbnf(Path(file).read_text(encoding="utf-8-sig")))
        except (OSError, UnicodeDecodeError) as error:
            raise RequestError(f"Cannot read {file} as a UTF-8 grammar: {error}", "file") from None

    @classmethod
    def from_json_schema(cls, json_schema: str, verbose: bool = True) -> Self:
        try:
            return cls(JsonSchema(json.loads(json_schema)))
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"json_schema must be JSON text: {error}", "json_schema") from None
