"""Restates the bounds of numbers so that llguidance enforces exactly them.

It reads bounds as doubles, and not always as the nearest. It also allows some values on an exclusive bound, such as
0 between 0 and 0.5, and refuses those that a bound's digits start with, such as 0.2 below 0.25.
"""

from __future__ import annotations

import math
from decimal import ROUND_CEILING, Context, Decimal
from fractions import Fraction

from llamasrv.constraints.schema.tree import Node

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# The nearest that a number comes to an exclusive bound of 0. The next double would have 324 digits.
_NEAR_ZERO = 1e-20
_EXACT_DIGITS = Context(prec=15, rounding=ROUND_CEILING)


def is_read_exactly(number: float) -> bool:
    """Whether llguidance takes `number` for what it is."""
    digits = Decimal(repr(number + 0))
    return abs(number) <= 2**53 if digits == digits.to_integral() else digits == _EXACT_DIGITS.plus(digits)


def restate_bounds(node: Node) -> None:
    """Replace the node's bounds by inclusive ones, and allow the values that llguidance would miss."""
    types = node.get("type")
    is_integer = "number" not in types if isinstance(types, list) else types == "integer"
    low, high = (_inclusive(node, keywords, sign, is_integer) for keywords, sign in ((BOUNDS[:2], 1), (BOUNDS[2:], -1)))
    bounds = {keyword: value for keyword, value in (("minimum", low), ("maximum", high)) if value is not None}
    step = Fraction(str(node.get("multipleOf", 0)))
    missed = {
        float(short)
        for bound in bounds.values()
        for short in _shortened(bound)
        if bounds.get("minimum", -math.inf) <= float(short) <= bounds.get("maximum", math.inf)
        and not (step and Fraction(short) % step)
    }
    if missed and not is_integer:
        node["allOf"] = [*node.get("allOf", ()), {"anyOf": [bounds, {"enum": sorted(missed)}]}]
    else:
        node.update(bounds)


def _inclusive(node: Node, keywords: tuple[str, ...], sign: int, is_integer: bool) -> float | None:
    """Remove one side's bounds, and return the outermost exact number within both. `sign` is 1 for the lower side."""
    found = []
    for keyword in filter(node.__contains__, keywords):
        bound, is_exclusive = sign * node.pop(keyword), keyword.startswith("exclusive")
        if is_integer:
            bound, is_exclusive = math.floor(bound) + 1 if is_exclusive else math.ceil(bound), False
        if is_exclusive:
            bound = float(_EXACT_DIGITS.next_plus(Decimal(repr(bound)))) if bound else _NEAR_ZERO
        elif not is_read_exactly(bound):
            bound = float(_EXACT_DIGITS.plus(Decimal(repr(bound))))
        found.append(bound)
    if not found:
        return None
    value: float = sign * max(found)
    return int(value) if value == int(value) else value


def _shortened(bound: float) -> list[Decimal]:
    """Return the numbers whose digits `bound` starts with, as 0.25 starts with 0.2 and 0."""
    whole, _, decimals = format(Decimal(repr(bound)), "f").partition(".")
    return [Decimal(f"{whole}.{decimals[:count]}") + 0 for count in range(len(decimals.rstrip("0")))]
