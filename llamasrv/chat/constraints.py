"""Compiles what a caller asks of a reply into constraints."""

from __future__ import annotations

import json
from collections.abc import Callable

from llguidance import regex_to_lark

from llamasrv import native
from llamasrv.chat.lark import Lark, one_of, quote
from llamasrv.chat.options import Choices, Gbnf, JsonSchema, Output, Regex
from llamasrv.chat.tokenizer import PromptTokenizer
from llamasrv.engine.constraint import Constraint
from llamasrv.engine.grammars.combine import Either, Free
from llamasrv.engine.grammars.gbnf import compile_gbnf
from llamasrv.engine.grammars.guided import GrammarCache
from llamasrv.engine.grammars.schema import MAX_REGEX_BYTES, Schema, json_rule
from llamasrv.engine.grammars.table import TokenTable
from llamasrv.errors import RequestError

MAX_CHOICES_BYTES = 1 << 20

Maker = Callable[[], Constraint]


class Compiler:
    """Makes constraints for one vocabulary. Threads may share it."""

    def __init__(self, vocab: native.Vocab, tokenizer: PromptTokenizer) -> None:
        self.tokenizer = tokenizer
        self._table = TokenTable(vocab, tokenizer.markers.values(), tokenizer.encode_text)
        self._cache = GrammarCache(self._table)

    def output(self, output: Output) -> Maker:
        match output:
            case JsonSchema():
                schema = Schema.read(output.schema, "schema", output.strict)
                return self.lark(schema, lambda _: json_rule(schema.enforceable()), "schema")
            case Regex():
                _check_text([output.pattern], MAX_REGEX_BYTES, "regex")
                return self.lark(output, lambda _: f"/{regex_to_lark(output.pattern or '()', 'dw')}/", "regex")
            case Choices():
                if not isinstance(output.values, list | tuple) or not output.values:
                    raise RequestError("choices must be a list of at least one string", "choices")
                values = list(output.values)
                _check_text(values, MAX_CHOICES_BYTES, "choices")
                return self.lark(json.dumps(values), lambda lark: lark.terminal(one_of(map(quote, values))), "choices")
            case Gbnf():
                return compile_gbnf(output.grammar, self._table)
        raise RequestError(
            f"output must be a JsonSchema, Regex, Choices or Gbnf, not {type(output).__name__}", "output"
        )

    def lark(self, key: object, write: Callable[[Lark], str], param: str) -> Maker:
        """The grammar of the expression that `write` returns. The `repr` of `key` must determine it."""

        def grammar() -> str:
            lark = Lark(self.tokenizer)
            return lark.grammar(write(lark))

        return self._cache.get(f"{param} {key!r}", grammar, param)

    def either(self, first: Maker, second: Maker | None, opening: str) -> Maker:
        """`first` for a reply that starts with `opening`, and `second` for any other."""
        decisive = len(opening.encode())
        return lambda: Either(first(), (second or Free)(), decisive, self._table.pieces)


def _check_text(texts: list[str], limit: int, param: str) -> None:
    try:
        size = len("\n".join(texts).encode())
    except (TypeError, UnicodeEncodeError) as error:
        raise RequestError(f"{param} must be text: {error}", param) from error
    if size > limit:
        raise RequestError(f"{param} is larger than {limit:,} bytes", param)
