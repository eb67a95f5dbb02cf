"""Imports point one way, as docs/architecture.md says."""

import ast
import re
from pathlib import Path

import pytest

import mmfuse

ROOT = Path(__file__).parents[1]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("package", ["mmfuse", "mmfuse_asd"])
def test_no_module_imports_from_a_row_above_its_own(package):
    section = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split(f"## {package}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    rows = {name: row for row, cell in enumerate(cells) for name in re.findall(r"\w+", cell)}
    for path in (ROOT / package).rglob("*.py"):
        own = path.relative_to(ROOT / package).parts[0].removesuffix(".py")
        if own != "__init__":
            used = {name.split(".")[1] for name in imports(path) if name.startswith(f"{package}.")}
            assert {name for name in used if rows[name] < rows[own]} == set(), path


def test_the_packages_meet_only_at_the_cores_public_names():
    public = {f"mmfuse.{name}" for name in mmfuse.__all__}
    for path in (ROOT / "mmfuse_asd").rglob("*.py"):
        assert {name for name in imports(path) if name.startswith("mmfuse.")} <= public, path
    for path in (ROOT / "mmfuse").rglob("*.py"):
        assert not any(name.startswith("mmfuse_asd") for name in imports(path)), path
