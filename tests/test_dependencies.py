"""pyproject.toml declares exactly the packages that the source needs, each with only a lower bound."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DISTRIBUTION_NAMES = {"PIL": "pillow", "sklearn": "scikit-learn"}
# Required without an import statement.
INDIRECT_DEPENDENCIES = {
    "openpyxl",  # pandas needs it for .xlsx files
    "scikit-image",  # its sample images are read as package data
}
EXTRA_IMPORTS = {"transformer-lens"}


def find_imported_distributions():
    modules = set()
    for path in (ROOT / "cutaway").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"cutaway"}
    return {DISTRIBUTION_NAMES.get(package, package.replace("_", "-")) for package in packages}


def parse_requirement_names(requirements):
    return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}


def test_declared_dependencies_match_imports():
    expected = (find_imported_distributions() - EXTRA_IMPORTS) | INDIRECT_DEPENDENCIES
    assert parse_requirement_names(PROJECT["dependencies"]) == expected


def test_each_optional_import_has_extra():
    for name in EXTRA_IMPORTS:
        assert name in parse_requirement_names(PROJECT["optional-dependencies"][name])


def test_each_dependency_has_only_lower_bound():
    """`make test-oldest` pins the requirements of this form."""
    assert [item for item in PROJECT["dependencies"] if not re.fullmatch(r"[a-z0-9-]+>=[0-9.]+", item)] == []
