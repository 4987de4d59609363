"""Refuses the grammars that llama.cpp's parser cannot take.

It loops for ever on left recursion that is hidden behind a nullable rule, and takes exponential time on some grammars.
"""

from __future__ import annotations

import graphlib
from collections import defaultdict

from llamasrv.constraints.gbnf_syntax import ParsedGbnf, Repeat, Symbol

MAX_BRANCHES = 10_000

_MAX_TOTAL_BRANCHES = 5_000_000
_TERMINAL = ""


def _expand(parsed: ParsedGbnf) -> tuple[dict[str, list[list[str]]], dict[str, int]]:
    """Return the rules and their positions, with repetitions expanded into chains of rules as llama.cpp does."""
    rules: dict[str, list[list[str]]] = {}
    positions = dict(parsed.positions)

    def expand(symbol: Symbol, position: int) -> list[str]:
        if not isinstance(symbol, Repeat):
            return [symbol if isinstance(symbol, str) else _TERMINAL]
        item = expand(symbol.item, position)
        tail: list[str] = []
        for _ in range(1 if symbol.max is None else symbol.max - symbol.min):
            name = f"{{{len(rules)}}}"
            rules[name], positions[name] = [item + ([name] if symbol.max is None else tail), []], position
            tail = [name]
        return item * symbol.min + tail

    for name, alternatives in parsed.rules.items():
        at = positions[name]
        rules[name] = [[part for symbol in symbols for part in expand(symbol, at)] for symbols in alternatives]
    return rules, positions


def _nullable_rules(rules: dict[str, list[list[str]]]) -> set[str]:
    """Return the names of the rules that can match the empty string."""
    waiting: defaultdict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    for name, alternatives in rules.items():
        for symbols in map(set, alternatives):
            for symbol in symbols:
                waiting[symbol].append((name, symbols))
    found = [name for name, alternatives in rules.items() if [] in alternatives]
    for nullable in found:  # A work list: it grows as rules are found.
        for name, symbols in waiting.pop(nullable, ()):
            symbols.remove(nullable)
            if not symbols:
                found.append(name)
    return set(found)


def check_branching(parsed: ParsedGbnf) -> None:
    """Reject left recursion, and grammars with too many ways to reach the next character.

    llama.cpp keeps a stack for each way.
    """
    rules, positions = _expand(parsed)
    nullable = _nullable_rules(rules)
    starts = {
        name: [symbol for symbols in alternatives for symbol in _first_symbols(symbols, nullable)]
        for name, alternatives in rules.items()
    }
    branches: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(starts).static_order():
            branches[name] = min(1 + sum(branches[symbol] for symbol in starts.get(name, ())), MAX_BRANCHES + 1)
    except graphlib.CycleError as error:
        problem = "left recursion: this can come back to itself without a character between. Use `*` or `+`"
        parsed.refuse(min(positions[name] for name in error.args[1]), problem)
    total = 0
    for name, alternatives in rules.items():
        total += branches[name]
        widest = max(branches[name], *(_max_branches(symbols, branches, nullable) for symbols in alternatives))
        if widest > MAX_BRANCHES or total > _MAX_TOTAL_BRANCHES:
            parsed.refuse(positions[name], f"more than {MAX_BRANCHES:,} alternatives are open at once")


def _first_symbols(symbols: list[str], nullable: set[str]) -> list[str]:
    """Return the symbols that may come first: all up to and including the first that is not nullable."""
    first_required = next((index for index, symbol in enumerate(symbols) if symbol not in nullable), len(symbols))
    return symbols[: first_required + 1]


def _max_branches(symbols: list[str], branches: dict[str, int], nullable: set[str]) -> int:
    """Return the most branches that are open at any position in a sequence of symbols."""
    width = widest = 0
    for symbol in reversed(symbols):
        width = branches.get(symbol, 1) + (width if symbol in nullable else 0)
        widest = max(widest, width)
    return widest
