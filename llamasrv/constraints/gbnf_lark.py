"""Translates GBNF to llguidance's Lark syntax, without changing its language.

llguidance's lexer is greedy, so a terminal of several characters could take one that the next symbol needs. So either
the whole grammar is one terminal, if it is regular, or every terminal is a single character. The Earley parser then
does all the work, in polynomial time for any grammar.
"""

from __future__ import annotations

import graphlib
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from llamasrv.constraints.gbnf_syntax import MAX_SYMBOLS, Characters, Repeat, Rules, Symbol
from llamasrv.errors import RequestError

MAX_RULE_DEPTH = 20_000

_MAX_REGULAR_DEPTH = 50
_MAX_UNFOLDED_SIZE = 300
_MAX_TRIE_DEPTH = 20


class _Shape(NamedTuple):
    """A regular symbol with its rules and counted repetitions written out."""

    size: int
    depth: int
    loop_depth: int


def to_lark(rules: Rules, escape: int) -> tuple[str, int]:
    """Return the Lark grammar for simplified rules, and how deep its rules lead.

    Each reference to tokens comes after the token `escape`.
    """
    shapes = _regular_rules(rules)
    if "root" in shapes:
        names = {name: f"T{index}" for index, name in enumerate(shapes)}
        lines = [f"start: {names['root']}"]
        for name, terminal in names.items():
            branches = (" ".join(_expression(part, names) for part in symbols) or '""' for symbols in rules[name])
            lines.append(f"{terminal}: {' | '.join(branches)}")
        return "\n".join(lines), shapes["root"].depth
    return _Writer(rules, shapes, escape).write()


def _regular_rules(rules: Rules) -> dict[str, _Shape]:
    """Return the shape of each rule that leads to no recursion or token, and is not too deep or large to be a regex."""
    uses = {
        name: {item for symbols in alternatives for part in symbols if isinstance(item := _item(part), str)}
        for name, alternatives in rules.items()
    }
    order = graphlib.TopologicalSorter(uses)
    with suppress(graphlib.CycleError):
        order.prepare()
    shapes: dict[str, _Shape] = {}
    while ready := sorted(order.get_ready()):
        for name in ready:
            if any(_is_tokens(_item(part)) for symbols in rules[name] for part in symbols):
                continue
            parts = [_shape(part, shapes) for symbols in rules[name] for part in symbols] or [_Shape(0, 0, 0)]
            sizes, depths, loop_depths = zip(*parts, strict=True)
            if max(depths) < _MAX_REGULAR_DEPTH and sum(sizes) <= 100 * MAX_SYMBOLS:
                shapes[name] = _Shape(sum(sizes) + len(rules[name]), 1 + max(depths), max(loop_depths))
                order.done(name)
    return shapes


def _shape(symbol: Symbol, shapes: dict[str, _Shape]) -> _Shape:
    if not isinstance(symbol, Repeat):
        return shapes[symbol] if isinstance(symbol, str) else _Shape(1, 0, 0)
    size, depth, loop_depth = _shape(symbol.item, shapes)
    return _Shape(size * (symbol.max or symbol.min + 1), depth, loop_depth + (symbol.max is None))


class _Writer:
    """Writes a grammar as rules over single characters."""

    def __init__(self, rules: Rules, shapes: dict[str, _Shape], escape: int) -> None:
        self._escape = escape
        self._rules = rules
        self._shapes = shapes
        self._names = {name: f"r{index}" for index, name in enumerate(rules)}
        self._written: dict[str, list[list[str]]] = {}
        self._unfolded: dict[Repeat, str] = {}
        self._references: dict[Characters, str] = {}

    def write(self) -> tuple[str, int]:
        for name, alternatives in self._rules.items():
            parts = [list(map(self._symbol, symbols)) for symbols in alternatives]
            self._written[self._names[name]] = self._factored(parts, 0)
        if (depth := self._depth()) > MAX_RULE_DEPTH:
            raise RequestError(f"grammar has rules that lead more than {MAX_RULE_DEPTH:,} levels deep", "grammar")
        lines = [f"start: {self._names['root']}"]
        for name, written in self._written.items():
            lines.append(f"{name}: " + " | ".join(" ".join(parts) or '""' for parts in written))
        return "\n".join(lines), depth

    def _symbol(self, symbol: Symbol) -> str:
        if isinstance(item := _item(symbol), Characters) and item.are_tokens:
            if item not in self._references:
                ids = ",".join(f"{low}-{high}" for low, high in item.ranges)
                self._references[item] = self._add([[f"<[{self._escape}]>", f"<[{ids}]>"]])
            name = self._references[item]
            return _expression(symbol._replace(item=name), {name: name}) if isinstance(symbol, Repeat) else name
        if isinstance(symbol, Repeat) and symbol.max is None and symbol.item in self._shapes:
            shape = _shape(symbol, self._shapes)
            if shape.loop_depth > 1 and shape.size <= _MAX_UNFOLDED_SIZE and len(self._written) < MAX_SYMBOLS / 10:
                if symbol not in self._unfolded:
                    self._unfolded[symbol] = self._add([self._left_linear([], symbol)])
                return self._unfolded[symbol]
        return _expression(symbol, self._names)

    def _left_linear(self, before: list[str], symbol: Symbol) -> list[str]:
        """Return the sequence for `before` and then a regular `symbol`, in rules that recurse only at their start.

        In `([a-z]+ " "?)+` the inner loop may have begun at any letter, and the parser would follow each of them.
        In left-linear rules everything begins at one place.
        """
        if isinstance(symbol, Characters):
            return [*before, _terminal(symbol)]
        if isinstance(symbol, str):
            start, branches = [self._add([before])], []
            for symbols in self._rules[symbol]:
                branch = start
                for part in symbols:
                    branch = self._left_linear(branch, part)
                branches.append(branch)
            return [self._add(branches)]
        for _ in range(symbol.min):
            before = self._left_linear(before, symbol.item)
        if symbol.max is None:
            loop = self._add([before])
            self._written[loop].append(self._left_linear([loop], symbol.item))
            return [loop]
        ends = [[self._add([before])]]
        for _ in range(symbol.max - symbol.min):
            ends.append([self._add([self._left_linear(ends[-1], symbol.item)])])
        return [self._add(ends)]

    def _factored(self, alternatives: list[list[str]], depth: int) -> list[list[str]]:
        """Return `alternatives` with each common prefix written once.

        A list of words so becomes a trie, and the parser follows a few branches at a time, not thousands.
        """
        if depth == _MAX_TRIE_DEPTH:
            return alternatives
        groups: defaultdict[str, list[list[str]]] = defaultdict(list)
        for parts in alternatives:
            groups[parts[0] if parts else ""].append(parts)
        branches = []
        for group in groups.values():
            prefix = [
                column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*group, strict=False))
            ]
            rests = [parts[len(prefix) :] for parts in group]
            branches.append([*prefix, self._add(self._factored(rests, depth + 1))] if any(rests) else prefix)
        return branches

    def _add(self, alternatives: list[list[str]]) -> str:
        name = f"f{len(self._written)}"
        self._written[name] = alternatives
        return name

    def _depth(self) -> int:
        """Return the depth of a search from the root that visits each rule once, in llguidance's order."""
        seen, deepest = set(), 0
        stack = [iter([self._names["root"]])]
        while stack:
            name = next(stack[-1], None)
            if name is None:
                stack.pop()
            elif name in self._written and name not in seen:
                seen.add(name)
                stack.append(part.partition("{")[0] for parts in self._written[name] for part in parts)
                deepest = max(deepest, len(stack))
        return deepest


def _item(symbol: Symbol) -> str | Characters:
    return symbol.item if isinstance(symbol, Repeat) else symbol


def _is_tokens(item: str | Characters) -> bool:
    return isinstance(item, Characters) and item.are_tokens


def _expression(symbol: Symbol, names: dict[str, str]) -> str:
    if isinstance(symbol, Repeat):
        return f"{_expression(symbol.item, names)}{{{symbol.min},{symbol.max or ''}}}"
    return names[symbol] if isinstance(symbol, str) else _terminal(symbol)


@lru_cache(maxsize=1024)
def _terminal(characters: Characters) -> str:
    (low, high), *others = characters.ranges
    if low == high and not others and chr(low).isalnum():
        return f'"{chr(low)}"'
    return "/[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in characters.ranges) + "]/"
