"""Identifies a request: serializes its options for run.json, and computes digests of its options and input files."""

import hashlib
import inspect
import json
import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from cutaway.files import expand_user_path, list_input_files
from cutaway.hooks.network import Network
from cutaway.report.ownership import EXECUTION_OPTIONS

# The values of these options can be private, so run.json stores only a digest of in-memory data.
DATA_OPTIONS = ("data", "train_data", "test_data", "detect_on", "reference")
MAX_LISTED_ITEMS, SAMPLED_ELEMENTS = 200, 64
INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
ARRAY_TYPES = (Tensor, np.ndarray, pd.DataFrame, pd.Series)
CONTAINER_TYPES = (dict, list, tuple, range)
Scalar = str | int | float | None


def serialize_option(value: Any) -> Any:
    """Returns `value` in JSON-serializable form. An arbitrary object or a long list is replaced by its name or type."""
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, dict):
        return {str(key): serialize_option(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range) and len(value) <= MAX_LISTED_ITEMS:
        return [serialize_option(item) for item in value]
    return value if isinstance(value, Scalar) else f"<{get_object_name(value)}>"


def serialize_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the "options" entry of run.json. In-memory data is replaced by its length and its digest."""
    return {
        name: f"<{get_object_name(value)} of {len(value):,} items, SHA-256 {compute_digest(value)}>"
        if name in DATA_OPTIONS
        and (isinstance(value, (*CONTAINER_TYPES, *ARRAY_TYPES)) or hasattr(value, "_fingerprint"))
        else serialize_option(value)
        for name, value in arguments.items()
    }


def serialize_load_arguments(arguments: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the arguments of `cutaway.load` for each of `arguments` that is a model loaded by name or path."""
    return {
        name: {
            key: str(item).removeprefix("torch.") if key == "dtype" else serialize_option(item)
            for key, item in load_arguments.items()
            if item is not None
        }
        for name, value in arguments.items()
        if isinstance(value, Network) and (load_arguments := getattr(value, "load_arguments", None))
    }


def get_object_name(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)


def compute_tensor_fingerprint(tensor: Tensor) -> list[Any]:
    """Returns the shape, an integer checksum of all elements, which is exact on any device, and a strided sample."""
    bits = tensor.detach().reshape(-1).view(INTEGER_DTYPES[tensor.element_size()])
    sample = bits[:: len(bits) // SAMPLED_ELEMENTS + 1]
    return [tensor.shape, torch.cat([bits.sum(0, keepdim=True, dtype=bits.dtype), sample]).tolist()]


def compute_weight_fingerprints(module: nn.Module) -> list[Any]:
    tensors = (*module.parameters(), *module.buffers())
    return [compute_tensor_fingerprint(tensor) for tensor in tensors if not (tensor.is_meta or tensor.is_sparse)]


def get_function_code_and_values(function: FunctionType) -> list[Any]:
    """Returns the code of `function`, and the values that it reads from its defaults, closure and global variables."""
    variables = inspect.getclosurevars(function)
    constants = {
        name: value
        for name, value in variables.globals.items()
        if isinstance(value, ARRAY_TYPES) or is_plain_data(value)
    }
    return [function.__code__, function.__defaults__, function.__kwdefaults__, variables.nonlocals, constants]


def get_json_substitute(item: Any) -> Any:
    """Returns a substitute for `item`, as the `default` of `json.dumps`. Raises ValueError if `item` is opaque."""
    match item:
        case Network():
            return [item.module, getattr(item, "vision", None) and item.vision.description]  # type: ignore[attr-defined]
        case nn.Module():
            return [repr(item), compute_weight_fingerprints(item)]
        case Tensor():
            return compute_tensor_fingerprint(item)
        case pd.DataFrame() | pd.Series():
            return [list(map(str, getattr(item, "columns", ()))), item.to_numpy().tolist()]
        case np.ndarray() | np.generic():
            return item.tolist() if item.dtype.hasobject else [item.shape, item.tobytes()]
        case Image.Image():
            with suppress(OSError, ValueError):  # the reader reports an image that cannot be decoded
                return getattr(item, "filename", "") or item.resize((16, 16), Image.Resampling.NEAREST).tobytes()
            return None
        case bytes():
            return hashlib.sha256(item).hexdigest()
        case Mapping():
            return {str(key): entry for key, entry in item.items()}
        case FunctionType():
            return get_function_code_and_values(item)
        case MethodType():
            return [item.__func__, item.__self__]
        case BuiltinFunctionType():
            return item.__qualname__
        case partial():
            return [item.func, item.args, item.keywords]
        case CodeType():
            return [item.co_code, item.co_consts, item.co_names]
    if hasattr(item, "_fingerprint"):  # a `datasets.Dataset`
        return item._fingerprint
    if hasattr(item, "name_or_path") and hasattr(item, "__len__"):  # a tokenizer
        return [item.name_or_path, len(item)]
    if " at 0x" not in (text := repr(item)):
        return text
    if not hasattr(item, "__dict__"):
        raise ValueError(f"Cannot read the content of a {get_object_name(item)}.")
    return [get_object_name(item), vars(item)]


def compute_digest(value: Any) -> str:
    """Returns 16 hexadecimal digits that depend on the content of `value`.

    They are random if the content cannot be read, as for a generator, so that no two such values compare equal.
    """
    try:
        return hashlib.sha256(json.dumps(value, default=get_json_substitute, skipkeys=True).encode()).hexdigest()[:16]
    except (ValueError, RuntimeError, KeyError):  # also a reference cycle, or a tensor without plain storage
        return secrets.token_hex(8)


def compute_request_digest(command: str, arguments: Mapping[str, Any]) -> str:
    """Returns a digest of `command` and `arguments`, with paths resolved and `EXECUTION_OPTIONS` excluded."""

    def resolve_paths(value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) <= MAX_LISTED_ITEMS:
            return [resolve_paths(item) for item in value]
        is_path = isinstance(value, str | os.PathLike) and value and os.path.exists(expand_user_path(value))
        return expand_user_path(value).resolve() if is_path else value

    options = {name: value for name, value in arguments.items() if name not in EXECUTION_OPTIONS and value is not None}
    return compute_digest([command, {name: resolve_paths(value) for name, value in sorted(options.items())}])


def is_plain_data(value: Any) -> bool:
    """Returns whether `value` has only scalars and paths. Another object could change undetected between two runs."""
    if isinstance(value, CONTAINER_TYPES):
        return all(map(is_plain_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Scalar | Path)


def list_input_paths(arguments: Mapping[str, Any]) -> list[Path]:
    """Returns the existing files and directories that `arguments` refer to, as PATH or as PATH:FUNCTION."""
    candidates = set()
    for name, value in arguments.items():
        if name in EXECUTION_OPTIONS:
            continue
        if name in DATA_OPTIONS and isinstance(value, list | tuple):  # a text such as "." is not a path
            value = [item for item in value[:MAX_LISTED_ITEMS] if isinstance(item, str | Path) and os.path.isfile(item)]
        for item in value[:MAX_LISTED_ITEMS] if isinstance(value, list | tuple) else [value]:
            candidates |= {str(item), str(item).rpartition(":")[0]} if isinstance(item, str | os.PathLike) else set()
    return sorted({path.resolve() for path in map(expand_user_path, filter(None, candidates)) if os.path.exists(path)})


def compute_file_metadata_digest(paths: Iterable[Path]) -> str:
    """Returns a digest of the name, size and modification time of each file under `paths`, except outputs of runs."""
    files = (
        file
        for path in paths
        for file in ([path / name for name in list_input_files(path)] if path.is_dir() else [path])
    )
    return compute_digest(
        [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in files if file.exists()]
    )
