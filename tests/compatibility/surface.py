"""Describes what users can rely on. Run it, as `python -m tests.compatibility.surface`, to record an addition."""

import argparse
import ast
import dataclasses
import inspect
import json
import re
import typing
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

from llamasrv._options import checked
from llamasrv.cli import build_parser
from llamasrv.cli.spellings.llama_server import GIVEN
from llamasrv.server.app import create_app
from llamasrv.server.settings import ServerOptions

RECORD = Path(__file__).with_name("surface.json")
MODULES = ["llamasrv", "llamasrv.compat", "llamasrv.errors", "llamasrv.models", "llamasrv.native", "llamasrv.profiling"]


def parameters(function):
    """Positional ones carry their place. A required one is a promise too: no later release may add another."""
    found = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD and "Unpack[" in str(parameter.annotation):
            options = eval(parameter.annotation, vars(import_module(function.__module__)))
            found += typing.get_args(options)[0].__annotations__
        elif not parameter.name.startswith("_") and parameter.kind is not parameter.VAR_KEYWORD:
            is_required = parameter.default is parameter.empty
            where = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}:"
            found.append(f"{where}{parameter.name}{'!' * is_required}")
    return found


def python_names():
    # Users get these from a call, and never construct them.
    returned = {"AsyncLLM", "AsyncStream", "Stream", "Slot", "Vocab", "Context", "Choice", "Result", "Event"}
    returned |= {"Logprob", "Timings", "ToolCall", "ToolCallDelta", "ToolRunResult", "Usage"}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path, parameters(value) if inspect.isfunction(value) else []
            if not inspect.isclass(value):
                continue
            for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
                if not field.name.startswith("_"):
                    yield f"{path}.{field.name}", []
            for member, held in inspect.getmembers(value):
                is_inherited = any(hasattr(base, member) for base in (Exception, list) if issubclass(value, base))
                is_own = not is_inherited and not member.startswith("_")
                if is_own or member == "__call__" or (member == "__init__" and name not in returned):
                    is_written_here = inspect.isfunction(held) or inspect.ismethod(held)
                    yield f"{path}.{member}", parameters(held) if is_written_here else []
            if inspect.isfunction(value.__init__) and not dataclasses.is_dataclass(value):
                for attribute in re.findall(r"self\.([a-z]\w*)(?::[^=]*)? = ", inspect.getsource(value.__init__)):
                    yield f"{path}.{attribute}", []


def is_in_the_manual(path):
    """Whether a member of a class is named in the code of the pages on that class. Only those are promised."""
    _, module, *_, name = path.split(".")
    docs = RECORD.parents[2] / "docs"
    pages = [docs / "guides/low-level.md"] if module == "native" else docs.glob("[!i]*/*.md")
    code = " ".join(span for page in pages for span in re.findall("`+[^`]+`+", page.read_text()))
    return name.startswith("__") or module == "compat" or bool(re.search(rf"\b{name}\b", code))


def ray_names():
    """Read from the source, since Ray is an extra that the quick tests do without."""
    for node in ast.parse(RECORD.parents[2].joinpath("llamasrv/ray/__init__.py").read_text()).body:
        if isinstance(node, ast.FunctionDef):
            yield f"llamasrv.ray.{node.name}", [f"{place}:{one.arg}!" for place, one in enumerate(node.args.args)]


def commands(parser, path="llamasrv"):
    if path.startswith("llamasrv profile "):
        parser.parse_known_args([])  # A tool adds its flags only when it is used.
    # The flags that only llama-server has follow the pinned llama.cpp, and a test of their own holds them to it.
    yield path, [flag for action in parser._actions if action.dest != GIVEN for flag in action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from commands(subparser, f"{path} {name}")


def routes():
    document = create_app(SimpleNamespace(has_several=True, slots=lambda: 0), checked(ServerOptions, {})).openapi()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            schema = document["components"]["schemas"].get(body.get("$ref", "").rpartition("/")[2], {})
            fields = [name + "!" * (name in schema.get("required", ())) for name in schema.get("properties", ())]
            yield f"{method.upper()} {path}", fields


def is_member(path):
    return path.rpartition(".")[0] not in MODULES


def surface():
    names = [(path, parts) for path, parts in python_names() if not is_member(path) or is_in_the_manual(path)]
    found = [*names, *ray_names(), *commands(build_parser()), *routes()]
    return {name: sorted(parts) for name, parts in sorted(found)}


def breaks(released, present):
    for name, parts in released.items():
        if name not in present:
            yield f"{name} is gone"
            continue
        now = {part.rstrip("!") for part in present[name]}
        yield from (f"{name} has lost {part}" for part in parts if part.rstrip("!") not in now)
        yield from (f"{name} now requires {part}" for part in present[name] if "!" in part and part not in parts)


if __name__ == "__main__":
    if broken := list(breaks(json.loads(RECORD.read_text()) if RECORD.exists() else {}, surface())):
        raise SystemExit("\n".join(broken))
    lines = [f" {json.dumps(name)}: {json.dumps(parts)}" for name, parts in surface().items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
