"""Writes the grammar for a call's arguments in any order.

A fixed order would mask an argument once a later one has been written, and the model would leave it out.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from llamasrv.chat.lark import LarkBuilder, one_of

# The grammar has a rule for each subset of the members that it tracks.
MAX_TRACKED = 5


class Member(NamedTuple):
    """The Lark expression for one name and its value."""

    expression: str
    is_required: bool


def any_order(lark: LarkBuilder, members: Sequence[Member], separator: str = "") -> str:
    """Return an expression for `members` in any order, with every required one.

    Among more than `MAX_TRACKED` members an optional one can repeat. More required ones than that keep their order.
    """
    rules = [lark.rule(member.expression) for member in members]
    required = frozenset(index for index, member in enumerate(members) if member.is_required)
    tracked = frozenset(range(len(members))) if len(members) <= MAX_TRACKED else required
    others = [rule for index, rule in enumerate(rules) if index not in tracked]
    other = lark.rule(one_of(others)) if others else ""
    # The repetition is bounded, so that a model cannot repeat itself for ever.
    more_others = lark.rule(f"({separator} {other}){{0,{len(others)}}}") if others else ""

    def next_members(left: frozenset[int]) -> list[str]:
        choices = sorted(left)[: 1 if len(tracked) > MAX_TRACKED else None]
        return [f"{rules[index]} {rest(left - {index})}" for index in choices]

    @cache
    def rest(left: frozenset[int]) -> str:
        """The rule for what follows a member, while the tracked members `left` are unwritten."""
        following = f"({separator} {one_of(next_members(left))}){'' if left & required else '?'}" if left else ""
        return lark.rule(f"{more_others} {following}")

    if len(tracked) > MAX_TRACKED:
        # The rules are written from the last member back, so that the recursion stays shallow.
        for count in range(len(tracked)):
            rest(frozenset(sorted(tracked)[len(tracked) - count :]))
    first = next_members(tracked) + ([f"{other} {rest(tracked)}"] if others else [])
    return one_of(first) + ("" if required else "?") if first else ""
