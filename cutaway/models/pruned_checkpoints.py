"""Saves a model without some of its blocks, in a form that its own library loads without cutaway."""

import copy
import inspect
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_model
from torch import Tensor, nn

from cutaway.errors import CutawayError, UnsupportedModelError, get_error_first_line
from cutaway.models.adapters.sentence_head import get_sentence_head, set_sentence_head
from cutaway.models.adapters.transformers_files import save_checkpoint, suppress_transformers_logging
from cutaway.models.loading import get_module_libraries
from cutaway.models.model import Model
from cutaway.models.pruning import (
    NativeCall,
    copy_module,
    count_blocks_by_stage,
    get_parent_path,
    record_native_call,
    shorten_config,
)

WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True)
class PrunedCheckpoint:
    """A validated pruned model.

    Attributes:
        write: Saves it to a directory.
        loading_lines: Python that loads it from the directory in the variable `path`.
        notes: What the checkpoint lacks.
    """

    write: Callable[[Path], object]
    loading_lines: list[str]
    notes: list[str] = field(default_factory=list)


def build_pruned_checkpoint(
    model: Model, retained_layers: Sequence[int], inputs: dict[str, Tensor]
) -> PrunedCheckpoint:
    """Builds `model` with only `retained_layers`, as loading its checkpoint would, on the same tensors.

    A transformers or timm model gets a shorter config. Any other, and a vision model whose config cannot express the
    deletion, is saved as the weights of its original architecture with `nn.Identity` for each deleted block.

    Raises:
        UnsupportedModelError: If no such model has the output on `inputs` that `model` has without those blocks.
    """
    libraries, call = get_module_libraries(model.module), record_native_call(model, inputs, retained_layers)
    is_transformers = "transformers" in libraries and not model.is_plain
    builders = [build_transformers_checkpoint] * is_transformers + [build_timm_checkpoint] * ("timm" in libraries)
    builders += [build_weights_checkpoint] * (not is_transformers)
    cause = ""
    for build_checkpoint in builders:
        try:
            with suppress_transformers_logging(), torch.random.fork_rng([]):
                pruned, checkpoint = build_checkpoint(model, retained_layers, call)
                if call.is_reproduced_by(pruned):
                    return checkpoint
            cause = f"The blocks of {type(model.module).__name__} depend on their layer index, which pruning changes."
        except Exception as error:  # each library and family raises its own exception types
            cause = f"{type(model.module).__name__} cannot be built with fewer blocks: {get_error_first_line(error)}"
    raise UnsupportedModelError(cause)


def build_transformers_checkpoint(
    model: Model, retained_layers: Sequence[int], call: NativeCall
) -> tuple[nn.Module, PrunedCheckpoint]:
    module: Any = model.module
    if type(module).__name__.endswith(("Stack", "Encoder")):
        raise UnsupportedModelError("The encoder alone cannot be loaded as a checkpoint.")
    config = copy.deepcopy(module.config)
    shorten_config(config, model, retained_layers)
    with torch.device("meta"):
        pruned = type(module)(
            type(config).from_dict(config.to_dict(), attn_implementation=module.config._attn_implementation)
        )
    if hasattr(module, "pooler") and module.pooler is None:  # the checkpoint had none
        pruned.pooler = None
    assign_retained_tensors(pruned, model, retained_layers)
    pruned.tie_weights()
    if getattr(module, "generation_config", None) is not None:
        pruned.generation_config = copy.deepcopy(module.generation_config)
    set_sentence_head(pruned, get_sentence_head(module))
    lines, notes = ["import transformers", f"model = transformers.{type(module).__name__}.from_pretrained(path)"], []
    preprocessor = None
    if model.vision and (preprocessor := model.vision.processor):
        lines.append("processor = transformers.AutoImageProcessor.from_pretrained(path)")
    elif model.vision:
        notes.append(describe_preprocessing(model))
    else:
        with suppress(CutawayError):  # the inputs were token ids
            preprocessor = model.tokenizer if hasattr(model.tokenizer, "save_pretrained") else None
        lines += ["tokenizer = transformers.AutoTokenizer.from_pretrained(path)"] * (preprocessor is not None)
    if call.options.get("interpolate_pos_encoding"):
        notes.append("At this `image_size`, call the pruned model with interpolate_pos_encoding=True.")
    return pruned.eval(), PrunedCheckpoint(partial(save_checkpoint, pruned, preprocessor), lines, notes)


def build_timm_checkpoint(
    model: Model, retained_layers: Sequence[int], call: NativeCall
) -> tuple[nn.Module, PrunedCheckpoint]:
    import timm
    from timm.data import create_transform, resolve_model_data_config
    from timm.models._hub import save_config_for_hf, save_for_hf

    counts = count_blocks_by_stage(model, retained_layers)
    parameters = inspect.signature(type(model.module).__init__).parameters
    name = next(name for name in ("depth", "num_blocks", "layers", "depths") if name in parameters)
    model_args = {name: counts if name in ("layers", "depths") else len(retained_layers)}
    with tempfile.TemporaryDirectory() as directory:
        save_config_for_hf(model.module, str(Path(directory, "config.json")), model_args=model_args)
        pruned = timm.create_model(f"local-dir:{directory}")
    assign_retained_tensors(pruned, model, retained_layers)
    pruned.to(model.device).eval()
    lines, notes = ["import timm", "model = timm.create_model(f'local-dir:{path}', pretrained=True).eval()"], []
    if model.vision and model.vision.is_equivalent_to(create_transform(**resolve_model_data_config(pruned))):
        lines.append("transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))")
    elif model.vision:
        notes.append(describe_preprocessing(model))
    return pruned, PrunedCheckpoint(
        partial(save_for_hf, pruned, model_args=model_args, safe_serialization=True), lines, notes
    )


def build_weights_checkpoint(
    model: Model, retained_layers: Sequence[int], call: NativeCall
) -> tuple[nn.Module, PrunedCheckpoint]:
    pruned = copy_module(model.module, share_weights=True)
    deleted_paths = [block.path for layer, block in enumerate(model.blocks) if layer not in retained_layers]
    for path in deleted_paths:
        pruned.set_submodule(path, nn.Identity())

    def write_weights(directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        save_model(pruned, str(directory / WEIGHTS_FILE))

    library, _, name = model.name.partition("/")
    is_named = library == "torchvision" and name.isidentifier()
    lines = [
        "import safetensors.torch, torch" + ", torchvision" * is_named,
        f"model = torchvision.models.{name}()"
        if is_named
        else f"model = ...  # a new {type(model.module).__name__} with all its blocks",
        f"for name in {deleted_paths}: model.set_submodule(name, torch.nn.Identity())",
        f"safetensors.torch.load_model(model.eval(), f'{{path}}/{WEIGHTS_FILE}')",
    ]
    return pruned.eval(), PrunedCheckpoint(
        write_weights, lines, [describe_preprocessing(model)] if model.vision else []
    )


def describe_preprocessing(model: Model) -> str:
    assert model.vision
    return f"The pruned checkpoint does not include this run's preprocessing: {model.vision.description}."


def assign_retained_tensors(pruned: nn.Module, model: Model, retained_layers: Sequence[int]) -> None:
    """Gives `pruned` the tensors of `model`. In each list of blocks, the retained ones take the first paths."""
    source_prefixes, used_counts = {}, Counter[str]()
    for layer in retained_layers:
        parent_path = get_parent_path(model.blocks[layer].path)
        paths = [block.path for block in model.blocks if get_parent_path(block.path) == parent_path]
        source_prefixes[f"{paths[used_counts[parent_path]]}."] = f"{model.blocks[layer].path}."
        used_counts[parent_path] += 1

    def get_source_name(name: str) -> str:
        prefix = next((prefix for prefix in source_prefixes if name.startswith(prefix)), "")
        return source_prefixes.get(prefix, "") + name.removeprefix(prefix)

    weights = model.module.state_dict()
    source_names = {name: get_source_name(name) for name in pruned.state_dict()}
    required_names = {name for name in weights if name.startswith(tuple(source_prefixes.values()))}
    if unused := required_names - set(source_names.values()):  # in half precision, comparing outputs can miss this
        raise UnsupportedModelError(f"The pruned architecture has no tensor for {min(unused)}.")
    pruned.load_state_dict({name: weights[source_name] for name, source_name in source_names.items()}, assign=True)
    for name, buffer in list(pruned.named_buffers(remove_duplicate=False)):
        if buffer.is_meta:  # non-persistent buffers, such as rotary tables
            parent_path, _, buffer_name = name.rpartition(".")
            setattr(pruned.get_submodule(parent_path), buffer_name, model.module.get_buffer(get_source_name(name)))
