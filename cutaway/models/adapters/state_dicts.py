"""Reads state dicts from weights files, however a training framework nested them, without executing any code."""

import argparse
import os
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from cutaway.errors import CutawayError, format_truncated_list, get_error_first_line, raise_unless
from cutaway.files import expand_user_path

WEIGHT_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
NUMPY_CONSTRUCTORS: list[Any] = [np.float64().__reduce__()[0], np.zeros(0).__reduce__()[0]]
HEAD_NAME_PATTERN = re.compile(r"(\w*head\w*|fc|classifier|cls|pooler|decoder)\.")
# Masks and tables that older libraries saved but that the config determines, and pretraining's `mask_token`.
IGNORABLE_TENSOR_PATTERN = re.compile(
    r"(\b(attn|attention)\.bias|masked_bias|_mask|inv_freq|position_ids|token_type_ids|relative_position_index"
    r"|relative_coords_table|num_batches_tracked|mask_token|embeddings\._weight)$"
)
# Plain data that trainers store beside the weights.
SAFE_PICKLE_GLOBALS: list[Any] = [
    argparse.Namespace,
    type(Path()),
    np.ndarray,
    np.dtype,
    (lambda default_factory=None: {}, "collections.defaultdict"),  # torch's unpickler fills only plain dicts
    *(list, dict, int, float),  # default factories of a defaultdict
    # NumPy 1 and NumPy 2 write different module names.
    *(
        (function, f"numpy.{package}.multiarray.{function.__name__}")
        for function in NUMPY_CONSTRUCTORS
        for package in ("core", "_core")
    ),
    *(type(np.dtype(type_code)) for type_code in ("f2", "f4", "f8", "i4", "i8", "u1", "u4", "?")),
]


def parse_weights_source(source: str) -> tuple[Path, str]:
    """Splits `FILE:KEY` into a path and a key. The key is empty if there is none."""
    file, _, key = source.rpartition(":")
    literal_path = expand_user_path(source)
    return (
        (expand_user_path(file), key)
        if file.lower().endswith(WEIGHT_FILE_SUFFIXES) and not os.path.exists(literal_path)
        else (literal_path, "")
    )


def is_weights_file(source: str) -> bool:
    """Returns whether `source` is an existing file, or a missing path with the suffix of a weights file."""
    file, _ = parse_weights_source(source)
    return os.path.isfile(file) or (file.suffix.lower() in WEIGHT_FILE_SUFFIXES and not os.path.exists(file))


@dataclass(frozen=True)
class StateDicts:
    """All tensors in a file, keyed by full dotted path."""

    file: Path
    tensors: dict[str, Tensor]
    key: str  # the KEY of `FILE:KEY`, or empty

    def select_state_dict(self, names: Collection[str]) -> dict[str, Tensor]:
        """Returns the tensors under the prefix that matches the most `names`, with that prefix removed.

        Raises:
            CutawayError: If no tensor matches, or the file contains several matching models.
        """
        names, match_counts = set(names), {}  # type: ignore[var-annotated]
        for path in self.tensors:
            starts = [0, *(dot.end() for dot in re.finditer(r"\.", path))]
            prefix = next((path[:start] for start in starts if path[start:] in names), None)
            if prefix is not None and (not self.key or f".{self.key}." in f".{prefix}"):
                match_counts[prefix] = match_counts.get(prefix, 0) + 1
        key_text = f" under {self.key!r}" if self.key else ""
        first_name = next(iter(self.tensors))
        raise_unless(
            match_counts,
            f"No tensor in {self.file}{key_text} belongs to this architecture. The first tensor is {first_name}.",
        )
        best_prefix = max(match_counts, key=match_counts.__getitem__)
        candidates = [
            prefix.rstrip(".") for prefix, count in match_counts.items() if 2 * count > match_counts[best_prefix]
        ]
        if len(candidates) > 1 and best_prefix:
            raise CutawayError(
                f"{self.file} contains several models: {', '.join(candidates)}. Select one, as in "
                f"{self.file}:{candidates[0]}."
            )
        return {
            path.removeprefix(best_prefix): tensor
            for path, tensor in self.tensors.items()
            if path.startswith(best_prefix)
        }


def read_state_dicts(source: str) -> StateDicts:
    """Reads all tensors from `FILE` or `FILE:KEY`, a safetensors file or a torch pickle.

    Raises:
        CutawayError: If the file is missing or unreadable, contains pickled code, or has no named tensors.
    """
    file, key = parse_weights_source(source)
    raise_unless(os.path.isfile(file), f"There is no file {file}.")
    try:
        if file.suffix.lower() == ".safetensors":
            contents = load_file(file)
        else:
            with torch.serialization.safe_globals(SAFE_PICKLE_GLOBALS):
                contents = torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise CutawayError(f"Cannot read {file}: {error.strerror}.") from error
    except Exception as error:  # unpickling arbitrary bytes can raise any exception type
        if global_match := re.search(r"GLOBAL (\S+)", str(error)):
            raise CutawayError(
                f"{file} contains pickled code ({global_match[1]}), which is never executed. "
                "Save only `model.state_dict()`."
            ) from error
        if "Unsupported operand" in str(error) and zipfile.is_zipfile(file):
            raise CutawayError(
                f"{file} uses a pickle protocol that torch cannot read safely. Save it with torch.save's default."
            ) from error
        raise CutawayError(f"{file} is corrupt, or is not a weights file ({type(error).__name__}).") from error
    tensors = dict(flatten_state_dict(contents))
    raise_unless(tensors, f"{file} contains no named tensors.")
    return StateDicts(file, tensors, key)


def flatten_state_dict(contents: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yields (dotted path, tensor) for each tensor in nested mappings."""
    if isinstance(contents, Mapping):
        for key, value in contents.items():
            path = f"{prefix}{key}".replace("_orig_mod.", "")  # `torch.compile` inserts this at any depth
            yield from [(path, value)] if isinstance(value, Tensor) else flatten_state_dict(value, f"{path}.")


def load_weights_strict(module: nn.Module, weights: StateDicts) -> list[str]:
    """Loads every tensor of `module`, after resizing or removing its head to match. Returns notes on unused tensors."""
    tensors = weights.select_state_dict(module.state_dict())
    # Fine-tuning changes the number of classes, which the architecture name does not specify.
    linear_layers = [(path, layer) for path, layer in module.named_modules() if isinstance(layer, nn.Linear)]
    head_count = 2 if hasattr(module, "head_dist") else 1  # distilled DeiT
    for path, layer in linear_layers[-head_count:]:
        saved_weight = tensors.get(f"{path}.weight")
        if saved_weight is None and HEAD_NAME_PATTERN.match(f"{path}.") and f"{path}.bias" not in tensors:
            module.set_submodule(path, nn.Identity())  # a backbone that was saved without its head
            vars(module)["num_classes"] = 0
        elif saved_weight is not None and len(saved_weight) != len(layer.weight):
            module.set_submodule(path, nn.Linear(layer.in_features, len(saved_weight), bias=layer.bias is not None))
            vars(module)["num_classes"] = len(saved_weight)
    try:
        missing, unused = module.load_state_dict(tensors, strict=False)
    except RuntimeError as error:
        reason = get_error_first_line(ValueError(str(error).partition("\n")[2]))
        raise CutawayError(f"{weights.file} does not fit this architecture: {reason}") from error
    return validate_loaded_keys(str(weights.file), module, missing, unused)


def validate_loaded_keys(
    source: str, module: nn.Module, missing: Collection[str], unused: Collection[str]
) -> list[str]:
    """Validates the `missing` and `unused` tensor names of a load. Returns a note on harmless unused tensors.

    Raises:
        CutawayError: If a tensor is missing, belongs to an extra layer, or is unused but affects the computation.
    """
    raise_unless(
        not missing,
        f"{source} lacks {format_truncated_list(sorted(missing))}. Missing tensors are never randomly initialized.",
    )
    name_patterns = {re.sub(r"\d+", "#", name) for name in module.state_dict()}
    extra_layer_names = [name for name in unused if re.sub(r"\d+", "#", name) in name_patterns or "lora_" in name]
    raise_unless(
        not extra_layer_names,
        f"{source} has layers that the architecture lacks: {format_truncated_list(sorted(extra_layer_names))}.",
    )
    ignored_names = [name for name in unused if belongs_to_executed_submodule(module, name)]
    raise_unless(
        not ignored_names,
        f"{source} contains {format_truncated_list(sorted(ignored_names))}, which {type(module).__name__} would "
        "ignore, changing the output. Load it with the library that saved it, and pass the live module.",
    )
    return [f"The architecture does not use {format_truncated_list(sorted(unused))}."] if unused else []


def belongs_to_executed_submodule(module: nn.Module, name: str) -> bool:
    """Returns whether the unused tensor `name` belongs to a submodule that runs, rather than to an omitted head."""
    if IGNORABLE_TENSOR_PATTERN.search(name):
        return False
    parent = dict(module.named_modules()).get(name.rpartition(".")[0])
    if parent is not module and isinstance(getattr(parent, "weight", None), Tensor):  # a layer's scale or bias
        return True
    base_model, name = (
        getattr(module, "base_model", module),
        name.removeprefix(f"{getattr(module, 'base_model_prefix', '')}."),
    )
    if "." not in name:
        return name.endswith(("_token", "_tokens"))
    child = dict(base_model.named_children()).get(name.partition(".")[0])
    # A transformers base model may have a placeholder with the name of a head's layer, as BEiT does.
    is_placeholder = isinstance(child, nn.Identity) and hasattr(module, "base_model")
    return child is not None and not is_placeholder and not HEAD_NAME_PATTERN.match(name)
