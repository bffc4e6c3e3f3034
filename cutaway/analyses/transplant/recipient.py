"""Builds the recipient of a head transfer: randomly initialized, or a copy of a model. Also saves it."""

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from cutaway.backends.memory import require_memory
from cutaway.errors import CutawayError, UnsupportedModelError, raise_unless
from cutaway.interventions.graft import get_vocabulary
from cutaway.models.adapters.hub import find_checkpoint
from cutaway.models.adapters.transformers_adapter import resolve_tokenizer
from cutaway.models.adapters.transformers_files import (
    read_transformers_config,
    resolve_saved_model_class,
    save_checkpoint,
    suppress_transformers_logging,
)
from cutaway.models.loading import build_architecture, get_module_libraries, load, unwrap_module
from cutaway.models.model import Model
from cutaway.runtime.inputs import find_tokenizer
from cutaway.runtime.request import get_object_name
from cutaway.training.loop import fork_seeded_rng
from cutaway.user_code import load_user_function


class RecipientFactory:
    """Builds recipients from `into`, which is never modified. One without a tokenizer gets the donor's, if that fits.

    A transformers model is built from its config. A function is called. Any other module is copied, because nothing
    says how to initialize it again.
    """

    def __init__(self, into: Any, donor: Model, overrides: dict[str, Any], keep_weights: bool) -> None:
        into = donor if into is None else into
        into = load_user_function(into) if isinstance(into, str) and ".py:" in into else into
        self.device = donor.device
        self.notes: list[str] = []
        module = unwrap_module(into) if isinstance(into, nn.Module) else getattr(into, "module", into)
        self.is_function = callable(into) and not isinstance(into, nn.Module | Model)
        is_plain = self.is_function or (
            isinstance(module, nn.Module) and "transformers" not in get_module_libraries(module)
        )
        raise_unless(not (is_plain and overrides), "`config` needs `into` to be a transformers model.")
        self.config: Any = None if is_plain else load_model_config(module, overrides)
        self.into = into
        self.name = (self.config.name_or_path or self.config.model_type) if self.config else get_object_name(module)
        self.tokenizer = find_tokenizer(into) if isinstance(into, Model) else None
        if self.config and not isinstance(into, Model):
            with suppress(CutawayError):
                self.tokenizer = resolve_tokenizer(
                    into if isinstance(into, str | os.PathLike) else self.config.name_or_path
                )
        self.fallback_tokenizer = None if self.tokenizer else find_tokenizer(donor)
        self.original = (
            None if self.is_function or not (is_plain or keep_weights) else load(into, tokenizer=self.tokenizer)
        )
        if is_plain and self.original and not keep_weights:
            self.notes.append("`into` is not a transformers model, so its present weights serve as the fresh ones.")

    def build_model(self, seed: int) -> Model:
        """Returns a new float32 model on the donor's device."""
        if self.original:
            module = copy.deepcopy(self.original.module)
        elif self.is_function:
            with fork_seeded_rng(seed):
                module = build_architecture(self.into)
        else:
            module = create_random_module(self.config, seed)
        module = module.float().eval().requires_grad_().to(self.device)
        options: dict[str, Any] = {}
        if (original := self.original) and original.is_plain:
            options = {"example": original.example, "blocks": original.block_paths, "task": original.stated_task}
        model = load(module, tokenizer=self.tokenizer, **options)
        if model.text is None:
            raise CutawayError(f"`into` must be a model of text or of token ids, but {self.name} is not.")
        fallback, self.fallback_tokenizer = self.fallback_tokenizer, None
        if fallback and max(get_vocabulary(fallback).values(), default=0) < model.text.vocabulary_size:
            self.tokenizer, model = fallback, load(module, tokenizer=fallback, **options)
            self.notes.append("`into` has no tokenizer, so the recipient uses the donor's.")
        model.name = f"{'a copy of' if self.original else 'a fresh'} {self.name}"
        return model


def save_recipient(module: nn.Module, tokenizer: Any, directory: Path) -> None:
    """Saves a transformers checkpoint, or any other module's state dict as model.safetensors."""
    tokenizer = tokenizer if hasattr(tokenizer, "save_pretrained") else None
    if "transformers" in get_module_libraries(module):
        save_checkpoint(module, tokenizer, directory)
        return
    directory.mkdir(parents=True, exist_ok=True)
    # Tied weights are stored under each of their names, so that `load_state_dict` is strict.
    weights = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in module.state_dict().items()}
    save_file(weights, directory / "model.safetensors")
    if tokenizer:
        tokenizer.save_pretrained(directory)


def parse_config_overrides(config: Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Parses FIELD=VALUE items. A value that is not valid JSON remains a string."""
    if isinstance(config, Mapping):
        return dict(config)
    overrides: dict[str, Any] = {}
    for item in [config] if isinstance(config, str) else config:
        name, separator, overrides[name] = item.partition("=")
        raise_unless(separator, f"`config` takes FIELD=VALUE, got {item!r}.")
        with suppress(ValueError):
            overrides[name] = json.loads(overrides[name])
    return overrides


def load_model_config(source: Any, overrides: Mapping[str, Any] | None = None) -> Any:
    """Returns a copy of the transformers config of a hub name, directory, model or config, with `overrides` applied."""
    if isinstance(source, str | os.PathLike):
        config = read_transformers_config(find_checkpoint(str(source), None))
    else:
        module = source.module if isinstance(source, Model) else source
        config = copy.deepcopy(getattr(module, "config", module))
        raise_unless(hasattr(config, "model_type"), f"Expected a transformers model, got {type(module).__name__}.")
        config.architectures = [type(module).__name__] if hasattr(module, "config") else config.architectures
    if config.is_encoder_decoder:
        raise UnsupportedModelError("An encoder-decoder cannot be a recipient. Pass another model as `into`.")
    for name in overrides or {}:
        raise_unless(hasattr(config, name), f"Invalid `config`: a {config.model_type} config has no field {name!r}.")
    with wrap_config_errors(config):
        config.update(dict(overrides or {}))
        if overrides and (layer_types := getattr(config, "layer_types", None)):
            config.layer_types = list(islice(cycle(layer_types), config.num_hidden_layers))
        config.validate()
    return config


def create_random_module(config: Any, seed: int, model_class: Any = None) -> Any:
    """Returns a float32 model with the default random initialization of its architecture."""
    model_class = model_class or resolve_saved_model_class(config)
    with wrap_config_errors(config), torch.device("meta"):
        parameter_count = model_class(copy.deepcopy(config)).num_parameters()
    require_memory(4 * parameter_count, f"A model of {parameter_count:,} parameters", "Choose a smaller one.")
    with fork_seeded_rng(seed), wrap_config_errors(config):
        return model_class._from_config(copy.deepcopy(config), dtype=torch.float32).eval()


@contextmanager
def wrap_config_errors(config: Any) -> Iterator[None]:
    """Converts the exceptions that transformers raises for an invalid `config` to CutawayError."""
    try:
        with suppress_transformers_logging():
            yield
    except CutawayError:
        raise
    except Exception as error:  # config validators raise custom exception classes
        cause = " ".join(str(error).split())[:240]
        raise CutawayError(f"No {config.model_type} can be built with these settings: {cause}") from error
