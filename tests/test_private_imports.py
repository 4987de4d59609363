"""Ruff's SLF001 refuses `other._name`. It has no rule for `from other import _name` within a project."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_module_imports_a_private_name_of_another():
    found = []
    for path in [*(ROOT / "llamasrv").rglob("*.py"), *(ROOT / "profiling").glob("*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("llamasrv"):
                package = ROOT.joinpath(*node.module.split("."))
                for name in (alias.name for alias in node.names):
                    is_module = (package / f"{name}.py").exists()
                    if name.startswith("_") and not name.endswith("__") and not is_module:
                        found.append(f"{path.relative_to(ROOT)}: {name}")
    assert found == []
