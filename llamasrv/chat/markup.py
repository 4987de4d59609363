"""Compares and cuts the text that templates write around messages, without splitting a tag such as `<|end|>`."""

from __future__ import annotations

import re
from itertools import takewhile

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_TAG_OR_CHARACTER = re.compile(f"{TAG.pattern}|.", re.DOTALL)


def common_start(*texts: str) -> str:
    """Return the longest text that all of `texts` start with."""
    columns = zip(*map(_TAG_OR_CHARACTER.findall, texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def through_first_tag(text: str) -> str:
    """Return `text` up to the end of its first tag, or all of it if it has none."""
    found = TAG.search(text)
    return text[: found.end()] if found else text
