"""`cutaway.load`, which builds a `Model` from a hub name, a path or a live module."""

import copy
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import torch
from PIL import Image
from torch import Tensor, nn

from cutaway.backends.devices import resolve_device
from cutaway.errors import CutawayError, get_error_first_line, raise_unless
from cutaway.hooks.network import Inputs, Network
from cutaway.models.adapters.hub import find_checkpoint
from cutaway.models.adapters.image_libraries import (
    build_timm_model_spec,
    build_torchvision_model_spec,
    load_timm_model,
    load_torchvision_model,
)
from cutaway.models.adapters.image_processors import resolve_image_preprocessor
from cutaway.models.adapters.plain_modules import adapt_plain_module
from cutaway.models.adapters.state_dicts import is_weights_file, load_weights_strict, read_state_dicts
from cutaway.models.adapters.transformers_adapter import build_transformers_model_spec, resolve_tokenizer
from cutaway.models.adapters.transformers_files import load_transformers_checkpoint
from cutaway.models.model import Model, ModelSpec
from cutaway.models.nets import convnet
from cutaway.models.outputs import OutputTask
from cutaway.models.vision import ImagePreprocessor, ImageSize, parse_image_size
from cutaway.user_code import load_user_function

ModelSource = str | Path | nn.Module | Model
Architecture = str | nn.Module | Callable[[], nn.Module]
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@torch.inference_mode(False)  # weights created in inference mode cannot be used with autograd
def load(
    source: ModelSource,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    architecture: Architecture | None = None,
    tokenizer: Any = None,
    image_size: Sequence[int] | int | None = None,
    blocks: Sequence[str] | None = None,
    transform: Callable[[Image.Image], Tensor] | Any = None,
    example: Inputs | Callable[[], Inputs | None] | None = None,
    task: OutputTask | None = None,
) -> Model:
    """Loads a model, finds its blocks and hook points, and validates that instrumentation preserves its output.

    Args:
        source: A hub name, `torchvision/NAME`, a directory, a weights file (`FILE:KEY` selects one of several state
            dicts in it), or a live module. A live module is never modified: it is copied if it has to be moved or cast.
        device: Defaults to CUDA if available, or a live module's device. "auto" shards a large model across the GPUs.
        dtype: Defaults to float32, or a live module's dtype.
        revision: Branch, tag or commit of a hub model.
        architecture: For a weights file, its model: a hub name or directory, a module, a function that builds one,
            or such a function as file.py:function. A module is copied, not modified.
        tokenizer: A tokenizer, its name or directory, any object with `encode` and `decode`, or file.py:function that
            returns one. Overrides the model's tokenizer.
        image_size: A side length or (height, width). Overrides the model's input size.
        blocks: Module paths of the blocks, or of their list, if tracing cannot infer them.
        transform: A function from an RGB image to a tensor, an image processor or its name or directory, or
            "imagenet". Overrides the model's preprocessing.
        example: A small input to trace, for a module from an unsupported library. A function is called for it, only if
            nothing else shows what the module reads. A module that takes token ids of any length needs none.
        task: What the output means, where the model does not show it: "causal" or "masked" token logits, "classifier",
            "multi_label", "regression" or "features".

    Returns:
        The instrumented model. If `source` is a `Model` and no argument changes it, `source` itself.

    Raises:
        CutawayError: If an argument is invalid, or the model cannot be found or read.
        UnsupportedModelError: If the model cannot be instrumented faithfully.
    """
    raise_unless(
        dtype is None or dtype in (*DTYPES, *DTYPES.values()),
        f"`dtype` must be one of {', '.join(DTYPES)}, got {dtype!r}.",
    )
    raise_unless(
        task in (None, *get_args(OutputTask)), f"`task` must be one of {', '.join(get_args(OutputTask))}, got {task!r}."
    )
    load_arguments = {"dtype": dtype, "revision": revision, "architecture": architecture, "tokenizer": tokenizer}
    load_arguments |= {"image_size": image_size, "blocks": blocks, "transform": transform, "task": task}
    get_example, example = (example, None) if callable(example) else (lambda: None, example)
    torch_dtype = DTYPES[dtype] if isinstance(dtype, str) else dtype
    size, previous_model, peft_model = parse_image_size(image_size), None, None
    if isinstance(source, str | os.PathLike):
        target_device = "auto" if device == "auto" else resolve_device(device)
        # Weight initialization consumes random numbers, so preserve the caller's RNG state.
        with torch.random.fork_rng([]):
            module, revision, notes = load_module(str(source), revision, architecture, torch_dtype, target_device)
        name = str(source)
    else:
        raise_unless(
            isinstance(source, nn.Module | Model),
            f"The model must be a name, a path or an nn.Module, got {type(source).__name__}.",
        )
        raise_unless(
            revision is architecture is None, "`revision` and `architecture` do not apply to an already loaded model."
        )
        existing_model = source if isinstance(source, Model) else Network.active_networks.get(unwrap_module(source))
        original = unwrap_module(source.module if isinstance(source, Model) else source)
        module, name, notes = copy_to_device_and_dtype(original, device, torch_dtype), "", []
        peft_model = existing_model.peft_model if isinstance(existing_model, Model) else find_activated_lora(source)
        raise_unless(
            peft_model is None or module is original, "An activated LoRA cannot be copied. Move it before the call."
        )
        if isinstance(existing_model, Model):
            if module is original and all(
                option is None for option in (tokenizer, size, blocks, transform, example, task)
            ):
                return existing_model
            previous_model, name, revision, notes = (
                existing_model,
                existing_model.name,
                existing_model.revision,
                existing_model.notes,
            )
    if previous_model:
        blocks, task = blocks or previous_model.block_paths, task or previous_model.stated_task
        if previous_model.text and tokenizer is None:
            with suppress(CutawayError):
                tokenizer = previous_model.tokenizer
        if transform is None and previous_model.vision and not previous_model.vision.error_message:
            transform = previous_model.vision.source if size else previous_model.vision
        if previous_model.is_plain and example is None:
            example = previous_model.example["pixel_values"] if previous_model.vision else previous_model.example  # type: ignore[index]
    spec = build_model_spec(module, tokenizer, size, transform, example, get_example, peft_model)
    spec.task = task or spec.task
    spec.name, spec.revision, spec.notes = name or spec.name, revision, notes + spec.notes
    model = Model(spec, [blocks] if isinstance(blocks, str) else blocks)
    if isinstance(source, str | os.PathLike):
        model.load_arguments = {"source": str(source), **load_arguments}
    return model


def load_module(
    source: str,
    revision: str | None,
    architecture: Architecture | None,
    dtype: torch.dtype | None,
    device: torch.device | str,
) -> tuple[nn.Module, str | None, list[str]]:
    """Loads a module by name or path. Returns it, its hub commit, and notes for the report."""
    weights, name, dtype = None, source, dtype or torch.float32
    if is_weights_file(source):
        raise_unless(
            architecture is not None,
            f"{source} contains only weights. Give `architecture`: the hub name or directory of its model, a module, "
            "or a function that builds one, as file.py:function.",
        )
        weights, name = read_state_dicts(source), str(architecture)
        if callable(architecture) or ".py:" in name:
            module = build_architecture(architecture if callable(architecture) else load_user_function(name))
            notes = load_weights_strict(module, weights)
            return unwrap_module(module).eval().to(resolve_device(device), dtype), None, notes
    else:
        raise_unless(architecture is None, f"`architecture` requires a weights file, but {source} is not one.")
    if name.startswith("torchvision/") and not Path(name).exists():
        module, notes = load_torchvision_model(name.removeprefix("torchvision/"), weights)
    else:
        checkpoint = find_checkpoint(name, revision)
        revision = checkpoint.revision
        if checkpoint.config.get("model_type") == convnet.CONVNET_MODEL_TYPE:
            module, notes = convnet.load_convnet(checkpoint, weights)
        elif "pretrained_cfg" in checkpoint.config or "architecture" in checkpoint.config:
            module, notes = load_timm_model(checkpoint, weights)
        else:
            module, notes = load_transformers_checkpoint(checkpoint, weights, dtype, device)
            return module, revision, notes
    return module.eval().to(resolve_device(device), dtype), revision, notes


def build_architecture(architecture: nn.Module | Callable[[], nn.Module]) -> nn.Module:
    """Returns a new module to load weights into: a copy of `architecture`, or the result of calling it."""
    if isinstance(architecture, nn.Module):
        return copy.deepcopy(architecture)
    try:
        module = architecture()
    except Exception as error:  # the user's code can raise anything
        raise CutawayError(
            f"`architecture`, called with no arguments, raised {type(error).__name__}: {get_error_first_line(error)}"
        ) from error
    raise_unless(
        isinstance(module, nn.Module), f"`architecture` must return an nn.Module, got a {type(module).__name__}."
    )
    return module


def unwrap_module(module: nn.Module) -> nn.Module:
    """Returns the model inside `torch.compile`, data-parallel, PEFT, TransformerLens and training wrappers."""
    raise_unless(
        not any(base_class.__module__.startswith("torch.distributed.fsdp") for base_class in type(module).__mro__),
        "A model sharded by FSDP cannot run on a single rank. Analyze its saved checkpoints.",
    )
    wrapped = None
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        wrapped = module.module
    elif "_orig_mod" in module._modules:
        wrapped = module._modules["_orig_mod"]
    elif "peft" in get_module_libraries(module) and hasattr(module, "get_base_model"):
        is_prompt_learning = module.active_peft_config.is_prompt_learning  # type: ignore[union-attr]
        raise_unless(not is_prompt_learning, "Prompt-learning adapters are unsupported: they add virtual tokens.")
        wrapped = module.get_base_model()  # type: ignore[operator]
    elif "transformer_lens" in get_module_libraries(module):
        wrapped = getattr(module, "original_model", None)
    elif getattr(module.forward, "__qualname__", "") in ("_forward_unimplemented", "LightningModule.forward"):
        children = [child for child in module.children() if next(child.parameters(), None) is not None]
        wrapped = children[0] if len(children) == 1 else None
    return module if wrapped is None else unwrap_module(wrapped)


def find_activated_lora(source: nn.Module | Model) -> nn.Module | None:
    """Returns the PEFT wrapper in `source` if its adapter applies only after invocation tokens, else None."""
    modules = source.modules() if isinstance(source, nn.Module) else ()
    wrappers = (
        module
        for module in modules
        if "peft" in get_module_libraries(module) and hasattr(type(module), "active_peft_config")
    )
    return next(
        (module for module in wrappers if getattr(module.active_peft_config, "alora_invocation_tokens", None)), None
    )


def copy_to_device_and_dtype(
    module: nn.Module, device: str | torch.device | None, dtype: torch.dtype | None
) -> nn.Module:
    """Returns `module` if it already has `device` and `dtype`, else a converted deep copy."""
    target_device = None if device in (None, "auto") else resolve_device(device)
    weight = next((weight for weight in module.parameters() if weight.is_floating_point()), None)
    if weight is None or (target_device in (None, weight.device) and dtype in (None, weight.dtype)):
        return module
    raise_unless(
        module not in Network.active_networks,
        "A model's `device` or `dtype` cannot change inside a `with` block of hooks.",
    )
    module_copy = copy.deepcopy(module).to(target_device)
    for weight in module_copy.parameters():
        if dtype and weight.is_floating_point():
            weight.data = weight.data.to(dtype)
    # Non-persistent buffers, such as rotary frequencies, stay float32, as in a model loaded in half precision.
    for name in module_copy.state_dict().keys() & dict(module_copy.named_buffers()).keys():
        if dtype and (buffer := module_copy.get_buffer(name)).is_floating_point():
            buffer.data = buffer.data.to(dtype)
    return module_copy


def get_module_libraries(module: nn.Module) -> set[str]:
    """Returns the top-level packages that define `module`'s class and base classes, without importing them."""
    return {base_class.__module__.partition(".")[0] for base_class in type(module).__mro__}


def build_model_spec(
    module: nn.Module,
    tokenizer: Any,
    size: ImageSize | None,
    transform: Any,
    example: Inputs | None,
    get_example: Callable[[], Inputs | None],
    peft_model: nn.Module | None,
) -> ModelSpec:
    """Describes `module` with its library's adapter, or else from `transform`, `tokenizer` or `example`."""
    libraries = get_module_libraries(module)
    vision = (
        transform
        if isinstance(transform, ImagePreprocessor | None)
        else resolve_image_preprocessor(transform, size, module)
    )
    if "transformers" in libraries and example is None:
        return build_transformers_model_spec(module, tokenizer, size, vision, peft_model)
    if "timm" in libraries and example is None:
        return build_timm_model_spec(module, size, vision)
    if "torchvision" in libraries and example is None:
        return build_torchvision_model_spec(module, size, vision)
    if isinstance(module, convnet.ConvNet):
        return convnet.build_convnet_model_spec(module, size, vision)
    if example is None and tokenizer is None and vision is None:
        example = get_example()
    return adapt_plain_module(module, None if tokenizer is None else resolve_tokenizer(tokenizer), vision, example)
