"""Checks closed objects whose `patternProperties` match only a few keys, since each key can be written only once."""

from __future__ import annotations

import json
from collections.abc import Iterator

from llamasrv.constraints.guided import byte_matcher, next_bytes
from llamasrv.constraints.schema.tree import Node, walk_all

# For a whole schema. A pattern whose keys take more steps to list counts as having enough of them.
_MAX_STEPS = 20_000
_MAX_KEY_BYTES = 256


def too_few_keys(root: Node) -> Iterator[str]:
    """Drop each pattern that matches only listed keys, and yield the path of each object that lacks `minProperties`.

    llguidance would let such a pattern's object go on after a comma, where no key can follow.
    """
    steps = iter(range(_MAX_STEPS))
    for path, node in list(walk_all(root)):
        properties, least = node.get("properties", {}), int(node.get("minProperties", 0))
        keys: set[str] | None = {name for name, child in properties.items() if child is not False}
        for pattern, child in list(node.get("patternProperties", {}).items()):
            matched = _keys_matching(pattern, len(properties) + least + 1, steps)
            if matched is not None and matched <= properties.keys():
                properties.update({name: {"allOf": [properties[name], child]} for name in matched})
                del node["patternProperties"][pattern]
            elif child is not False:
                keys = None if keys is None or matched is None else keys | (matched - properties.keys())
        if node.get("additionalProperties") is False and keys is not None and len(keys) < least:
            yield path


def _keys_matching(pattern: str, limit: int, steps: Iterator[int]) -> set[str] | None:
    """Return the keys that `pattern` matches, or None if they may be more than `limit`."""
    start = byte_matcher("start: %json " + json.dumps({"type": "string", "pattern": pattern}), "schema")
    found, pending = set[str](), [(b"", start)]
    while pending:
        text, matcher = pending.pop()
        if matcher.is_error() or len(found) > limit or len(text) > _MAX_KEY_BYTES:
            return None
        if matcher.is_accepting():
            found.add(json.loads(text))
            continue
        # The closing quote is tried first, so that an endless pattern soon reaches the limit.
        for byte in sorted(next_bytes(matcher), key=lambda byte: byte == ord('"')):
            if next(steps, None) is None:
                return None
            (longer := matcher.deep_copy()).consume_token(byte)
            pending.append((text + bytes([byte]), longer))
    return found
