"""Keeps `multipleOf` within what llguidance enforces quickly.

Its automaton has a state for each remainder, and bounds multiply those by the number of digits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

from llamasrv.constraints.schema.tree import Node, lookup, walk_all

MAX_MODULUS = 100_000
MAX_BOUNDED_MODULUS = 10_000
MAX_LISTED_MULTIPLES = 30_000

_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
# In one schema, as a multiple of the limits above.
_MAX_TOTAL = 4


def slow_multiples(root: Node) -> Iterator[tuple[str, Node, str]]:
    """Turn a large `multipleOf` in a short range into an `enum`, and yield the path, node and reason of any other.

    The caller must remove the keyword from each node that is yielded, or stop.
    """
    paths = {id(node): (path, node) for path, node in walk_all(root)}
    if not any("multipleOf" in node for _, node in paths.values()):
        return
    costs: dict[object, float] = {}
    for path, node in paths.values():
        if _modulus(node) > MAX_BOUNDED_MODULUS and sum(costs.values()) < _MAX_TOTAL:
            costs[path] = _list_multiples(node) / MAX_LISTED_MULTIPLES
    for _, node in paths.values():
        parts = _conjuncts(root, node)
        bounds = [(key, part[key]) for part in parts for key in _LOWER + _UPPER if key in part]
        is_bounded = any(key in _UPPER or value != 0 for key, value in bounds)
        limit, modulus = MAX_BOUNDED_MODULUS if is_bounded else MAX_MODULUS, 1
        for part in (part for part in parts if "multipleOf" in part):
            combined = math.lcm(modulus, _modulus(part))
            key = combined, *bounds
            if combined > limit:
                reason = (
                    f"without its decimal point, it may be at most {MAX_MODULUS:,}, or {MAX_BOUNDED_MODULUS:,} for a "
                    f"number with bounds, unless those leave at most {MAX_LISTED_MULTIPLES:,} multiples"
                )
            elif key not in costs and combined > limit / 100 and sum(costs.values()) > _MAX_TOTAL:
                reason = "the schema has too many large ones"
            else:
                modulus = combined
                if combined > limit / 100:
                    costs[key] = combined / limit
                continue
            yield paths[id(part)][0], part, reason


def _modulus(node: Node) -> int:
    """Return the digits of `multipleOf` as an integer, such as 25 for 0.25, or 1 if there is none."""
    step = Decimal(str(abs(node.get("multipleOf", 1))))
    return int(step if step == int(step) else step.scaleb(-int(step.as_tuple().exponent))) or 1


def _list_multiples(node: Node) -> int:
    """Replace `multipleOf` and its bounds by the values that they allow, if those are few. Return how many."""
    step, types = Fraction(str(node["multipleOf"])), node.get("type")
    types = types if isinstance(types, list) else [types]
    if step <= 0 or step.denominator != 1 or any(name not in ("integer", "number", "null") for name in types):
        return 0
    steps = {key: Fraction(node[key]) / step for key in _LOWER + _UPPER if key in node}
    lows = [math.ceil(at) if key == "minimum" else math.floor(at) + 1 for key, at in steps.items() if key in _LOWER]
    highs = [math.floor(at) if key == "maximum" else math.ceil(at) - 1 for key, at in steps.items() if key in _UPPER]
    if not lows or not highs or not 0 <= min(highs) - max(lows) < MAX_LISTED_MULTIPLES:
        return 0
    values: list[int | None] = [index * step.numerator for index in range(max(lows), min(highs) + 1)]
    # llguidance reads numbers as doubles.
    if max(abs(max(lows)), abs(min(highs))) * step > 2**53:
        return 0
    if "null" in types:
        values.append(None)
    if "enum" in node:
        allowed = set(values)
        values = [value for value in node["enum"] if not isinstance(value, dict | list) and value in allowed]
    node["enum"] = values
    for key in ("multipleOf", *steps):
        del node[key]
    return len(values)


def _conjuncts(root: Node, node: Node) -> list[Node]:
    """Return `node`, and the schemas that `allOf` and references apply to the same value."""
    parts, seen = [node], {id(node)}
    for part in parts:  # A work list: it grows as schemas are found.
        for other in [*part.get("allOf", ()), lookup(root, part["$ref"]) if "$ref" in part else None]:
            if isinstance(other, dict) and id(other) not in seen:
                seen.add(id(other))
                parts.append(other)
    return parts
