"""Runs the public JSON Schema Test Suite against structured output, and fails if an invalid document gets through.

    python profiling/schema_suite.py path/to/JSON-Schema-Test-Suite

A document gets through if a reply of exactly its compact text, with the keys of its objects in any order, is allowed.
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from llamasrv import native
from llamasrv.chat import ChatFormat, JsonSchema
from llamasrv.constraints.base import Constraint
from llamasrv.errors import RequestError
from llamasrv.models import resolve

MAX_ORDERS = 720


def orders(value: Any) -> Iterator[Any]:
    """`value` with its keys in every order, since a grammar takes properties only in the schema's."""
    if isinstance(value, dict):
        for keys in itertools.permutations(value):
            for items in itertools.product(*(orders(value[key]) for key in keys)):
                yield dict(zip(keys, items, strict=True))
    elif isinstance(value, list):
        yield from map(list, itertools.product(*map(orders, value)))
    else:
        yield value


def gets_through(make: Callable[[], Constraint], vocab: native.Vocab, document: Any) -> bool:
    for variant in itertools.islice(orders(document), MAX_ORDERS):
        text = json.dumps(variant, ensure_ascii=False, separators=(",", ":"))
        tokens = [*vocab.encode(text, add_special=False), min(vocab.eog)]
        if make().allowed(tokens) == len(tokens):
            return True
    return False


def run(files: list[Path], vocab: native.Vocab, verbose: bool) -> Counter[str]:
    chat, counts = ChatFormat(vocab, None), Counter[str]()
    for path in files:
        for group in json.loads(path.read_text(encoding="utf-8")):
            counts["schemas"] += 1
            place = f"{path.name}: {group['description']}"
            try:
                make = chat.constrain(JsonSchema(group["schema"]))
            except RequestError as error:
                if verbose:
                    print(f"not compiled  {place}: {error}")
                continue
            counts["schemas compiled"] += 1
            for test in group["tests"]:
                kind = "valid" if test["valid"] else "invalid"
                outcome = "allowed" if gets_through(make, vocab, test["data"]) else "refused"
                counts[f"{kind} documents {outcome}"] += 1
                if (kind, outcome) == ("invalid", "allowed") or (verbose and (kind, outcome) == ("valid", "refused")):
                    print(f"{kind} {outcome}  {place}: {test['description']}")
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path, help="a checkout of json-schema-org/JSON-Schema-Test-Suite")
    parser.add_argument("--folder", default="draft2020-12", help="the folder under tests/ (default: %(default)s)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose vocabulary to use")
    parser.add_argument("--verbose", action="store_true", help="list the schemas and valid documents refused")
    arguments = parser.parse_args()
    folder = arguments.suite / "tests" / arguments.folder
    if not (files := sorted(folder.glob("*.json"))):
        parser.error(f"there are no test files in {folder}")
    with native.Model(resolve(arguments.model), vocab_only=True) as model:
        counts = run(files, model.vocab, arguments.verbose)
    counts.setdefault("invalid documents allowed", 0)
    for name, count in sorted(counts.items()):
        print(f"{count:5}  {name}")
    return int(counts["invalid documents allowed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
