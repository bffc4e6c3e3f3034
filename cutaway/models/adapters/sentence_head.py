"""The pooling, dense and normalization modules that a sentence-transformers checkpoint applies to its tokens."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cutaway.errors import UnsupportedModelError
from cutaway.models.adapters.hub import Checkpoint
from cutaway.models.adapters.state_dicts import read_state_dicts

# Set in the module's `__dict__`, so that its state dict and forward stay unchanged.
SENTENCE_HEAD_ATTRIBUTE = "sentence_head"
SENTENCE_CONFIG_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")  # copied on saving


def average_tokens(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens.where(weights > 0, 0) * weights).sum(1) / weights.sum(1)


# Each maps (batch, token, width) tokens and a (batch, token, 1) mask of ones and zeros to (batch, width).
POOLING_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask: tokens[:, 0],
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda tokens, mask: average_tokens(tokens, mask),
    "mean_sqrt_len": lambda tokens, mask: average_tokens(tokens, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda tokens, mask: average_tokens(tokens, mask * mask.cumsum(1)),
    "lasttoken": lambda tokens, mask: average_tokens(tokens, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))),
}


@dataclass
class SentenceHead:
    """Maps token features to one float32 embedding for each text."""

    pooling_modes: list[str] = field(default_factory=list)
    layers: nn.Sequential = field(default_factory=nn.Sequential)
    files: dict[str, Path] = field(default_factory=dict)  # by path within the checkpoint

    def __call__(self, tokens: Tensor, attention_mask: Tensor | None) -> Tensor:
        tokens = tokens.float()
        mask = torch.ones_like(tokens[..., :1]) if attention_mask is None else attention_mask[..., None].to(tokens)
        pooled = torch.cat([POOLING_MODES[mode](tokens, mask) for mode in self.pooling_modes], -1)
        return self.layers.to(pooled.device)(pooled)

    def save(self, directory: Path) -> None:
        for name, source in self.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, directory / name)


class Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings, dim=-1)


def get_sentence_head(module: nn.Module) -> SentenceHead | None:
    return vars(module).get(SENTENCE_HEAD_ATTRIBUTE)


def set_sentence_head(module: nn.Module, head: SentenceHead | None) -> None:
    vars(module).pop(SENTENCE_HEAD_ATTRIBUTE, None)
    if head is not None:
        vars(module)[SENTENCE_HEAD_ATTRIBUTE] = head


def get_module_kind(entry: dict[str, str]) -> str:
    """Returns the class name of an entry of modules.json."""
    return (entry.get("type") or entry.get("path", "").replace("_", ".")).rpartition(".")[2]


def has_pooling(checkpoint: Checkpoint) -> bool:
    file = checkpoint.find_file("modules.json")
    return file is not None and "Pooling" in map(get_module_kind, json.loads(file.read_bytes()))


def read_sentence_head(checkpoint: Checkpoint) -> SentenceHead | None:
    """Returns the modules that modules.json lists after the transformer, or None if there is no pooling module.

    Raises:
        UnsupportedModelError: If a module's type is not Pooling, Dense or Normalize, or a module lacks a file.
    """
    if not checkpoint.has_file("modules.json"):
        return None
    head = SentenceHead(files={name: file for name in SENTENCE_CONFIG_FILES if (file := checkpoint.find_file(name))})
    find_file = partial(_require_checkpoint_file, checkpoint, head.files)
    for entry in json.loads(find_file("modules.json").read_bytes())[1:]:
        path, class_name = entry.get("path", ""), get_module_kind(entry)
        if class_name == "Pooling":
            head.pooling_modes = parse_pooling_modes(json.loads(find_file(f"{path}/config.json").read_bytes()))
        elif class_name == "Dense":
            config = json.loads(find_file(f"{path}/config.json").read_bytes())
            head.layers.extend(
                build_dense_layers(config, find_file(f"{path}/model.safetensors", f"{path}/pytorch_model.bin"))
            )
        elif class_name == "Normalize":
            head.layers.append(Normalize())
        else:
            raise _build_sentence_head_error(
                checkpoint, f"has the unsupported sentence-transformers module {class_name!r}"
            )
    if unknown := set(head.pooling_modes) - set(POOLING_MODES):
        raise _build_sentence_head_error(checkpoint, f"has the unknown pooling mode {min(unknown)!r}")
    return head if head.pooling_modes else None


def parse_pooling_modes(config: dict[str, Any]) -> list[str]:
    """Returns the pooling modes in concatenation order. Newer configs list them, and older ones have boolean flags."""
    explicit_modes = config.get("pooling_mode")
    flagged_modes = [
        name.removeprefix("pooling_mode_") for name, flag in config.items() if flag is True and "_mode_" in name
    ]
    names = ([explicit_modes] if isinstance(explicit_modes, str) else explicit_modes) or flagged_modes
    modes = [name.removesuffix("_tokens").removesuffix("_token") for name in names]
    return modes if explicit_modes else sorted(modes, key=lambda mode: [*POOLING_MODES, mode].index(mode))


def build_dense_layers(config: dict[str, Any], weights_file: Path) -> list[nn.Module]:
    """Builds a linear layer and its activation. The activation's name is looked up in `torch.nn`, never imported."""
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    tensors = read_state_dicts(str(weights_file)).tensors
    linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in tensors.items()})
    package, _, name = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not (package.startswith("torch.nn") and hasattr(nn, name)):
        raise UnsupportedModelError(f"{weights_file.parent} has the activation {package}.{name}, which torch.nn lacks.")
    return [linear.requires_grad_(False), getattr(nn, name)()]


def _require_checkpoint_file(checkpoint: Checkpoint, files: dict[str, Path], *names: str) -> Path:
    """Returns the first of `names` that exists in `checkpoint`, and adds it to `files`."""
    for name in names:
        if ".." not in Path(name).parts and not Path(name).is_absolute() and (file := checkpoint.find_file(name)):
            return files.setdefault(name, file)
    raise _build_sentence_head_error(checkpoint, f"lacks {names[0]}, which its modules.json needs")


def _build_sentence_head_error(checkpoint: Checkpoint, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{checkpoint.name} {cause}. To analyze its token features, load it with AutoModel and pass the live module."
    )
