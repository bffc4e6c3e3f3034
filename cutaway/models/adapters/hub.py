"""Resolves a checkpoint's hub name or directory to its config and files."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn

from cutaway.errors import CutawayError, get_error_first_line, raise_unless
from cutaway.files import expand_user_path
from cutaway.hub_connection import is_hub_reachable

CONFIG_FILENAMES = ("config.json", "adapter_config.json")


@dataclass(frozen=True)
class Checkpoint:
    """The location and parsed config of a model or a PEFT adapter."""

    name: str  # a directory or a hub name
    revision: str | None  # a hub model's commit; it pins all files, and cached ones need no request
    config: dict[str, Any]
    is_adapter: bool

    def find_file(self, name: str) -> Path | None:
        """Returns the local path of the file `name`, downloading it if necessary, or None if it is unavailable."""
        from transformers.utils import cached_file

        try:
            file = cached_file(self.name, name, revision=self.revision)
        except OSError:
            return None
        return None if file is None else Path(file)

    def has_file(self, file: str) -> bool:
        return self.find_file(file) is not None

    def list_weight_files(self) -> list[Path]:
        """Returns the files or shards of the full model's weights, excluding adapter weights."""
        for name in ("model.safetensors", "pytorch_model.bin"):
            if file := self.find_file(name):
                return [file]
            if index := self.find_file(f"{name}.index.json"):
                shards = sorted(set(json.loads(index.read_text("utf-8"))["weight_map"].values()))
                return [self.find_file(shard) or index.with_name(shard) for shard in shards]
        return []


def find_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    """Resolves a directory, a hub name or `NAME@REVISION`, and reads its config.

    Raises:
        CutawayError: If the checkpoint does not exist, or its config cannot be fetched or parsed.
    """
    directory = expand_user_path(name)
    if os.path.isdir(directory):
        raise_unless(revision is None, f"`revision` applies only to hub models, but {name} is a directory.")
        # Next to an adapter, a config.json without full weights only describes the base model.
        has_full_weights = any(directory.glob("model*.safetensors")) or any(directory.glob("pytorch_model*"))
        file = next(
            (
                directory / filename
                for filename in CONFIG_FILENAMES[:: 1 if has_full_weights else -1]
                if (directory / filename).is_file()
            ),
            None,
        )
        if file is None:
            nested_checkpoints = [str(path.parent) for path in sorted(directory.glob("*/config.json"))]
            hint = (
                f"Did you mean {nested_checkpoints[0]}?"
                if nested_checkpoints
                else "For weights without a config, give their file and `architecture`."
            )
            raise CutawayError(f"{name} has no config.json. {hint}")
        name = str(directory)
    else:
        is_local_path = name.startswith(("/", ".", "~")) or name.count("/") > 1
        raise_unless(not is_local_path, f"There is no file or directory {name}.")
        name, _, inline_revision = name.partition("@")
        name, file = download_config(name, inline_revision or revision)
        revision = file.parent.name
    try:  # parse as strictly as transformers, whose error would not mention a byte-order mark
        return Checkpoint(name, revision, dict(json.loads(file.read_text("utf-8"))), file.name == CONFIG_FILENAMES[1])
    except (OSError, TypeError, ValueError) as error:
        raise CutawayError(f"Cannot read {file} as a JSON object: {get_error_first_line(error)}") from error


def find_source_commits(name: str, module: nn.Module) -> list[str]:
    """Returns the cached commits of the hub model `name` that the live `module` may have been loaded from.

    Commits that contain the module's first weight matrix are preferred. None does if the module was trained further.
    """
    from huggingface_hub import constants

    if not name or os.path.exists(name):
        return []
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    files = [file for pattern in ("*/model*.safetensors", "*/pytorch_model*.bin") for file in snapshots.glob(pattern)]
    matrix = next((weight for weight in module.parameters() if weight.ndim > 1 and not weight.is_meta), None)
    if matrix is not None and len({file.parent for file in files}) > 1:
        files = [file for file in files if contains_tensor(file, matrix)] or files
    return sorted({file.parent.name for file in files})


def contains_tensor(file: Path, tensor: Tensor) -> bool:
    """Returns whether a safetensors `file` has a tensor, under any name, with `tensor`'s shape and last row."""
    if file.suffix != ".safetensors":
        return False
    with safe_open(file, "pt") as reader:
        slices = map(reader.get_slice, reader.keys())
        rows = (
            tensor_slice[len(tensor) - 1 :]
            for tensor_slice in slices
            if tuple(tensor_slice.get_shape()) == tensor.shape
        )
        return any(row.to(tensor).equal(tensor[-1:]) for row in rows)


def download_config(name: str, revision: str | None) -> tuple[str, Path]:
    """Returns the location of the model's other files, and the path of its config.

    The location is `name`, or the cached snapshot directory if the hub is unreachable and offline mode is off.
    """
    from huggingface_hub import errors, hf_hub_download, is_offline_mode

    try:
        local_files_only = not is_hub_reachable(name)
        for filename in CONFIG_FILENAMES:
            with suppress(errors.LocalEntryNotFoundError if local_files_only else errors.RemoteEntryNotFoundError):
                file = Path(hf_hub_download(name, filename, revision=revision, local_files_only=local_files_only))
                # Given the hub name, transformers would retry the request for each optional file that is not cached.
                return str(file.parent) if local_files_only and not is_offline_mode() else name, file
    except errors.GatedRepoError as error:
        raise CutawayError(f"{name} is gated. Ask for access on its page, then run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        revision_text = f" at revision {revision}" if revision else ""
        raise CutawayError(
            f"There is no model {name}{revision_text}, on disk or on the hub. If it is private, run `hf auth login`."
        ) from error
    except OSError as error:
        raise CutawayError(
            f"Cannot fetch {name} from the model hub: {get_error_first_line(error.__cause__ or error)}"
        ) from error
    raise_unless(
        not local_files_only,
        f"Cannot reach the model hub, and {name} is not in the cache. Check the network, or give a directory.",
    )
    raise CutawayError(f"{name} has no config.json, so it is neither a transformers nor a timm model.")
