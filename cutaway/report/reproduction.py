"""Formats the shell command or the Python code that repeats a run."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from cutaway.registry import ANALYSES, format_command_name


def format_reproduction(run: Mapping[str, Any]) -> str:
    """Returns the shell command that repeats `run`, or Python code if the command line cannot express an argument."""
    options = {name: run["options"][name] for name in run["given"] if run["options"][name] is not None}
    if run["command"] not in ANALYSES or not all(is_cli_compatible(*item) for item in options.items()):
        return format_python_code(run, options)
    argv = ["cutaway", format_command_name(run["command"])]
    for name, value in options.items():
        items = [str(item) for item in (value if isinstance(value, list) else [value])]
        flag = name.replace("_", "-")
        if name in run["arguments"] and name != "data":
            argv += items
        elif isinstance(value, bool):
            argv.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            argv += [f"--{flag}", ",".join(items)]
    return shlex.join(argv)


def is_cli_compatible(name: str, value: Any) -> bool:
    if isinstance(value, list):
        return name != "data" and all(not isinstance(item, list) and is_cli_compatible(name, item) for item in value)
    return not isinstance(value, dict) and not contains_object(value)


def contains_object(value: Any) -> bool:
    """Returns whether the serialized option `value` has a placeholder such as "<Model>" for an in-memory object."""
    if isinstance(value, list | dict):
        return any(map(contains_object, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and re.fullmatch("<.+>", value) is not None


def format_python_code(run: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    """Returns a call of the analysis. A model from `cutaway.load` is loaded again, and other objects are variables."""
    lines = ["import cutaway"]

    def format_call(function: str, arguments: Mapping[str, Any], load_arguments: Mapping[str, Any]) -> str:
        for name, value in arguments.items():
            if name in load_arguments:
                lines.append(f"{name} = {format_call('cutaway.load', load_arguments[name], {})}")
            elif contains_object(value):
                lines.append(f"# Define `{name}` first. It was in memory: {re.sub('[<>]', '', str(value))}")
        keywords = (f"{name}={name if contains_object(value) else repr(value)}" for name, value in arguments.items())
        return f"{function}({', '.join(keywords)})"

    function = f"cutaway.{run['command']}" if run["command"] in ANALYSES else run["command"]
    call = format_call(function, options, run.get("load_arguments", {}))
    return "\n".join([*lines, call])
