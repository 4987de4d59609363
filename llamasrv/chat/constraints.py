"""Compiles structured output options (JSON Schema, regex, choices, GBNF) into constraints."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

from llguidance import regex_to_lark

from llamasrv import native
from llamasrv.chat.lark import ANY_TEXT, LarkBuilder, one_of, quote
from llamasrv.chat.options import Choices, Gbnf, JsonSchema, Output, Regex
from llamasrv.chat.prompt.tokenizer import PromptTokenizer
from llamasrv.constraints.base import Constraint
from llamasrv.constraints.choices import ChoiceConstraint, ChoiceTrie
from llamasrv.constraints.combine import Concat, Either, TokenBudget, Unconstrained
from llamasrv.constraints.gbnf import compile_gbnf
from llamasrv.constraints.guided import GrammarCache
from llamasrv.constraints.json_layout import JsonConstraint
from llamasrv.constraints.schema.narrowing import has_free_keys
from llamasrv.constraints.schema.normalize import MAX_REGEX_BYTES, Schema, json_rule
from llamasrv.constraints.schema.tree import walk_all
from llamasrv.constraints.text_matcher import TextMatcher
from llamasrv.constraints.token_table import TokenTable
from llamasrv.constraints.unique_keys import UniqueKeys
from llamasrv.errors import RequestError

MAX_CHOICES_BYTES = 1 << 20
_MAX_REMEMBERED = 4096

ConstraintFactory = Callable[[], Constraint]


class ConstraintCompiler:
    """Compiles grammars for one vocabulary. Thread-safe.

    Methods return a factory, because a constraint has state and each sequence needs its own.
    """

    def __init__(self, vocab: native.Vocab, tokenizer: PromptTokenizer) -> None:
        self.tokenizer = tokenizer
        self._table = TokenTable(vocab, tokenizer.markers.values(), tokenizer.encode_text)
        self._cache = GrammarCache(self._table)
        self._free_keys: dict[int, bool] = {}
        """By the hash of a schema, whether its objects may have keys that it does not list."""

    def output(self, output: Output) -> ConstraintFactory:
        """Compile a structured output option, or raise `RequestError` if it is invalid."""
        match output:
            case JsonSchema():
                return self._json(Schema.parse(output.schema, "schema", output.strict))
            case Regex():
                _check_text([output.pattern], MAX_REGEX_BYTES, "regex")
                return self.lark(output, lambda _: f"/{regex_to_lark(output.pattern or '()', 'dw')}/", "regex")
            case Choices():
                if not isinstance(output.values, list | tuple) or not output.values:
                    raise RequestError("choices must be a list of at least one string", "choices")
                _check_text(list(output.values), MAX_CHOICES_BYTES, "choices")
                return partial(ChoiceConstraint, ChoiceTrie(output.values, self._table))
            case Gbnf():
                return compile_gbnf(output.grammar, self._table, self._cache)
        raise RequestError(
            f"output must be a JsonSchema, Regex, Choices or Gbnf, not {type(output).__name__}", "output"
        )

    def text_matcher(self, output: Regex) -> Callable[[], TextMatcher]:
        """Compile the check of whether a reply that is cut at a stop string still matches `output`."""
        constraint = self.output(output)
        return lambda: TextMatcher(constraint(), self._table)

    def lark(self, key: object, write: Callable[[LarkBuilder], str], param: str) -> ConstraintFactory:
        """Compile the Lark expression that `write` returns.

        The result is cached by `repr(key)`, which must determine the grammar. Errors name the request's `param`.
        """

        def grammar() -> str:
            lark = LarkBuilder(self.tokenizer)
            return lark.grammar(write(lark))

        return self._cache.get(f"{param} {key!r}", grammar, param)

    def either(
        self, first: ConstraintFactory, second: ConstraintFactory | None, prefixes: list[str]
    ) -> ConstraintFactory:
        """Apply `first` to a reply that starts with one of `prefixes`, and `second` to any other."""
        starts = tuple(prefix.encode() for prefix in prefixes)
        return lambda: Either(first(), (second or Unconstrained)(), starts, self._table.pieces)

    def after(self, header: str, text: ConstraintFactory | None) -> ConstraintFactory | None:
        """Demand the trusted `header`, and then apply `text`."""
        if not header:
            return text
        first = self.lark(("header", header), lambda lark: lark.with_markers(header), "messages")
        return lambda: Concat(first(), (text or Unconstrained)())

    def text_without(self, texts: list[str]) -> ConstraintFactory:
        """Allow any text that has no marker and none of `texts`."""
        unwanted = f"{ANY_TEXT} {one_of(map(quote, texts))} {ANY_TEXT}"
        return self.lark(("without", texts), lambda lark: lark.terminal(f"{ANY_TEXT} & ~({unwanted})"), "tool_choice")

    def with_budget(self, inner: ConstraintFactory, budget: int, closing: str) -> ConstraintFactory:
        """Apply `inner`, and force the text `closing` after `budget` tokens."""
        tokens, on_new_line = map(self.tokenizer.encode_with_markers, (closing, closing.lstrip("\n")))
        return lambda: TokenBudget(inner(), budget, tokens, on_new_line, self._table.pieces)

    def _json(self, schema: Schema) -> ConstraintFactory:
        enforceable = cache(schema.enforceable)
        flexible = self.lark(schema, lambda _: json_rule(enforceable(), "flexible"), schema.param)
        compact = self._cache.matcher(
            f"compact {schema!r}", lambda: f"start: {json_rule(enforceable())}", schema.param, over_bytes=True
        )
        if (digest := hash(schema)) not in self._free_keys:
            if len(self._free_keys) >= _MAX_REMEMBERED:
                self._free_keys.clear()
            self._free_keys[digest] = any(has_free_keys(node) for _, node in walk_all(enforceable()))
        has_patterns, needs_unique_keys = '"patternProperties"' in schema.text, self._free_keys.get(digest, True)

        def constraint() -> Constraint:
            inner = JsonConstraint(flexible(), compact.deep_copy(), self._table)
            return UniqueKeys(inner, self._table, may_run_out=has_patterns) if needs_unique_keys else inner

        return constraint


def _check_text(texts: list[str], limit: int, param: str) -> None:
    try:
        size = len("\n".join(texts).encode())
    except (TypeError, UnicodeEncodeError) as error:
        raise RequestError(f"{param} must be text: {error}", param) from error
    if size > limit:
        raise RequestError(f"{param} is larger than {limit:,} bytes", param)
