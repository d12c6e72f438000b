"""Imports point one way, and library code never prints."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "toolkit" / "nnmcu"
LEVELS = [
    "errors machine bundled text",
    "settings files flags",
    "choices training_options",
    "options",
    "ir",
    "ops ctext",
    "passes",
    "importers",
    "data",
    "quantize",
    "frontends training",
    "isa",
    "kernels",
    "plan",
    "emit",
    "boards projects",
    "toolchain",
    "targets",
    "report",
    "api",
    "regression __init__",
    "cli pytest_plugin",
    "__main__",
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts.split()}


def parts():
    return sorted({path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")})


def syntax(part):
    paths = [PACKAGE / part] if part.endswith(".py") else (PACKAGE / part).rglob("*.py")
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))]


def imported(node):
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


@pytest.mark.parametrize("part", parts())
def test_a_part_imports_only_from_below(part):
    name = part.removesuffix(".py")
    modules = [module.split(".") for node in syntax(part) for module in imported(node)]
    used = {module[1] for module in modules if module[0] == "nnmcu"} - {name}
    assert {each for each in used if LEVEL[each] >= LEVEL[name]} == set()


def test_only_the_command_line_prints():
    def prints(part):
        return any(isinstance(node, ast.Name) and node.id == "print" for node in syntax(part))

    assert list(filter(prints, parts())) == ["cli"]
