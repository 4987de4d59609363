"""Rewrites a GBNF grammar's rules for an Earley parser, without changing its language."""

from __future__ import annotations

import heapq
from collections import defaultdict

from llamasrv.constraints.gbnf_syntax import MAX_SYMBOLS, Characters, Repeat, Rules, Symbol
from llamasrv.errors import RequestError


def simplify(rules: Rules) -> Rules:
    """Drop what matches no text, so that no reply meets a dead end, and turn right recursion into repetition.

    Raises `RequestError` if nothing is left.
    """
    lengths = _min_lengths(rules)
    if "root" not in lengths:
        raise RequestError("grammar matches no text: every way through root is endless or an empty set", "grammar")
    if max(lengths.values()) > MAX_SYMBOLS:
        raise RequestError(f"grammar has a rule whose shortest text is over {MAX_SYMBOLS:,} characters", "grammar")

    def matches(symbol: Symbol) -> bool:
        if isinstance(symbol, Repeat):
            return symbol.max != 0 and matches(symbol.item)
        return symbol in lengths if isinstance(symbol, str) else bool(symbol.ranges)

    simple: Rules = {}
    for name in lengths:
        alternatives = [
            list(filter(matches, symbols))
            for symbols in rules[name]
            if all(matches(part) or (isinstance(part, Repeat) and not part.min) for part in symbols)
        ]
        # The parser's work on right recursion grows with the text, so `a ::= x a | y` becomes `x* y`.
        if loops := [symbols[:-1] for symbols in alternatives if symbols[-1:] == [name]]:
            simple[f"{name} loop"] = loops
            simple[f"{name} end"] = [symbols for symbols in alternatives if symbols[-1:] != [name]]
            alternatives = [[Repeat(f"{name} loop", 0, None), f"{name} end"]]
        simple[name] = alternatives
    return simple


def _min_lengths(rules: Rules) -> dict[str, int]:
    """Return the length of the shortest text of each rule that matches any (Knuth's form of Dijkstra's algorithm)."""
    # For each alternative: its rule, its length so far, and how many of its references have no length yet.
    names: list[str] = []
    totals: list[int] = []
    missing: list[int] = []
    users: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    for name, alternatives in rules.items():
        for symbols in alternatives:
            needed = [(part.item, part.min) if isinstance(part, Repeat) else (part, 1) for part in symbols]
            needed = [(item, count) for item, count in needed if count]
            if any(isinstance(item, Characters) and not item.ranges for item, _ in needed):
                continue
            for item, count in needed:
                if isinstance(item, str):
                    users[item].append((len(names), count))
            names.append(name)
            totals.append(sum(count for item, count in needed if not isinstance(item, str)))
            missing.append(sum(isinstance(item, str) for item, _ in needed))
    ready = sorted((total, name) for name, total, count in zip(names, totals, missing, strict=True) if not count)
    lengths: dict[str, int] = {}
    while ready:
        length, name = heapq.heappop(ready)
        if name in lengths:
            continue
        lengths[name] = length
        for index, count in users[name]:
            totals[index] = min(totals[index] + count * length, MAX_SYMBOLS + 1)
            missing[index] -= 1
            if not missing[index]:
                heapq.heappush(ready, (totals[index], names[index]))
    return lengths
