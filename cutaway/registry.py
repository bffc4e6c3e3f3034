"""The built-in analyses, found without importing them. A line in `cutaway/__init__.pyi` registers one."""

import re
from importlib import import_module
from importlib.resources import files
from types import ModuleType

# The stub is the registry, so that the command line, lazy imports and users' editors all read one list.
ANALYSES: tuple[str, ...] = tuple(
    re.findall(r"(?m)^from \.analyses\.(\w+)\.analysis import", (files("cutaway") / "__init__.pyi").read_text("utf-8"))
)


def format_command_name(name: str) -> str:
    """Returns the command of the function `name`: patch-activations for patch_activations."""
    return name.replace("_", "-")


def get_analysis_description(name: str) -> str:
    """Returns the one-line description of the analysis `name`, which is the docstring of its package."""
    return import_module(f"cutaway.analyses.{name}").__doc__ or ""


def import_report_module(name: str) -> ModuleType:
    """Imports the module whose `build_sections` makes the report of the analysis `name`."""
    return import_module(f"cutaway.analyses.{name}.report")
