"""`reorder`, which builds a module with deleted, reordered or repeated blocks."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cutaway.backends.precision import disable_tf32
from cutaway.errors import raise_unless
from cutaway.hooks.blocks import MODULE_LIST_TYPES, Block
from cutaway.hooks.manager import HookManager, list_shortcut_modules
from cutaway.hooks.outputs import extract_output_tensor
from cutaway.hooks.replay import ReplayExecutor, ReplayPlan, Variant
from cutaway.hooks.stacking import Inputs
from cutaway.hooks.validation import outputs_match
from cutaway.models.adapters.sentence_head import get_sentence_head
from cutaway.models.loading import ModelSource, load
from cutaway.models.model import Model

VALIDATION_TOLERANCE = 1e-4


@dataclass(frozen=True)
class NativeCall:
    """The arguments with which a `Model` called its module, and the module's output."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor
    dtype: torch.dtype

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that do not depend on the inputs, such as `use_cache`."""
        return {name: value for name, value in self.kwargs.items() if isinstance(value, bool)}

    def is_reproduced_by(self, module: nn.Module) -> bool:
        with torch.no_grad(), disable_tf32():
            output = extract_output_tensor(module(*self.args, **self.kwargs))
        return outputs_match(output, self.output, self.dtype, VALIDATION_TOLERANCE)


def record_native_call(model: Model, inputs: Inputs, order: Sequence[int]) -> NativeCall:
    """Runs the blocks of `model` in `order`, without the hooks of enclosing `with` blocks."""
    calls: list[NativeCall] = []

    def store_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        calls.append(NativeCall(args, kwargs, extract_output_tensor(output), model.dtype))

    with model.suspend_hooks(), model.module.register_forward_hook(store_call, with_kwargs=True):
        model(inputs, order=order)
    raise_unless(calls, f"{model.name} runs through a wrapper, such as an activated LoRA's. Merge it into the model.")
    return calls[-1]


class ReorderedModel(nn.Module):
    """A model whose blocks run in `order`. It can be trained, moved, copied and saved like any module.

    Attributes:
        module: An instance of the original class. Unless `is_replayed`, its lists hold only the blocks of `order`, so
            it also works alone: a language model can generate.
        order: The indices of the original blocks.
    """

    def __init__(
        self,
        module: nn.Module,
        order: Sequence[int],
        call: NativeCall,
        replay: tuple[Sequence[Block], ReplayPlan] | None = None,
    ) -> None:
        super().__init__()
        self.module, self.order, self._replay, self._options = module, tuple(order), replay, call.options
        self._takes_keywords, self._takes_mapping = (
            not call.args,
            any(isinstance(value, Mapping) for value in call.args),
        )

    @property
    def is_replayed(self) -> bool:
        """Whether `module` keeps all its blocks, and only this wrapper runs them in `order`."""
        return self._replay is not None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Takes the original module's arguments, or one mapping of them, and returns its logits or features."""
        if len(args) == 1 and isinstance(args[0], Mapping) and not self._takes_mapping:
            inputs = dict(args[0])
            args, kwargs = (
                ((), inputs | kwargs) if self._takes_keywords or len(inputs) > 1 else ((*inputs.values(),), kwargs)
            )
        run_module = partial(self.module, *args, **self._options | kwargs)
        if self._replay:
            blocks, plan = self._replay
            manager = HookManager(self.module, blocks, list_shortcut_modules(self.module))
            run_module = partial(ReplayExecutor(manager, [], [plan], may_stack=False).run_plans, range(1), run_module)
        output, head = extract_output_tensor(run_module()), get_sentence_head(self.module)
        return head(output, kwargs.get("attention_mask")) if head else output


def reorder(model: ModelSource, order: Sequence[int], *, share_weights: bool = False, **options: Any) -> ReorderedModel:
    """Returns a module that runs the blocks of `model` in `order`. The model itself is not modified.

    Args:
        model: A hub name, a path or a live model.
        order: Block indices. Omitted blocks are deleted, and an index may repeat, with tied weights.
        share_weights: Use the memory of a live model's weights, not a copy. Training then changes both models.
        options: Keyword arguments of `cutaway.load`.

    Returns:
        An `nn.Module` in evaluation mode, which takes the model's inputs and returns its logits or features.

    Raises:
        CutawayError: If `order` is invalid or incompatible with the blocks' shapes, or replay validation fails.
    """
    loaded, order = load(model, **options), [int(layer) for layer in order]
    plan = loaded.plan_variant(Variant(order))
    loaded.validate_replay()
    raise_unless(loaded.module not in Model.active_networks, "A model cannot be copied inside a `with` block of hooks.")
    share_weights = share_weights or not isinstance(model, nn.Module | Model)
    call = record_native_call(loaded, loaded.example, order)
    with suppress(RuntimeError, TypeError, ValueError, LookupError, AttributeError):  # the lists cannot express `order`
        module = copy_module(loaded.module, share_weights=True)
        rearrange_block_lists(module, loaded, order)
        if len(plan) == len(order) and call.is_reproduced_by(module.eval()):
            return ReorderedModel(copy_module(module, share_weights), order, call).eval()
    module, blocks = copy_module(loaded.module, share_weights, loaded.blocks)
    for submodule in module.modules():  # a recomputation would run the original order
        if getattr(submodule, "gradient_checkpointing", False):
            vars(submodule)["gradient_checkpointing"] = False
    return ReorderedModel(module, order, call, (blocks, plan)).eval()


def copy_module(module: nn.Module, share_weights: bool, *companions: Any) -> Any:
    """Returns a deep copy of `module`, or with `companions` that refer to it, a tuple of copies.

    With `share_weights`, the copy has its own parameter objects on the same memory, so moving it moves only itself.
    """
    memo: dict[int, Any] = {}
    if share_weights:
        memo = {id(buffer): buffer for buffer in module.buffers()}
        for weight in module.parameters():
            memo[id(weight)] = (
                nn.Parameter(weight.data, weight.requires_grad) if type(weight) is nn.Parameter else weight
            )
    return copy.deepcopy((module, *companions) if companions else module, memo)


def get_parent_path(path: str) -> str:
    return path.rpartition(".")[0]


def count_blocks_by_stage(model: Model, layers: Sequence[int]) -> list[int]:
    """Returns how many of `layers` each of the model's lists of blocks holds."""
    parent_paths = [get_parent_path(block.path) for block in model.blocks]
    return [sum(parent_paths[layer] == path for layer in layers) for path in dict.fromkeys(parent_paths)]


def rearrange_block_lists(module: nn.Module, model: Model, order: Sequence[int]) -> None:
    """Refills each list of blocks in `module`, a copy of `model.module`, with its blocks in `order`.

    Raises:
        TypeError: If a block is not in a list of blocks only.
    """
    used_blocks, ordered_blocks = set[nn.Module](), []
    for index, layer in enumerate(order):
        block = module.get_submodule(model.blocks[layer].path)
        if block in used_blocks:  # each call needs its own index into a KV cache
            block = copy.deepcopy(block, {id(tensor): tensor for tensor in (*block.parameters(), *block.buffers())})
        used_blocks.add(block)
        ordered_blocks.append(block)
        for submodule in block.modules():
            vars(submodule).update(
                {name: index for name in ("layer_idx", "layer_id") if isinstance(vars(submodule).get(name), int)}
            )
    for parent_path in dict.fromkeys(get_parent_path(block.path) for block in model.blocks):
        parent = module.get_submodule(parent_path)
        layers = [layer for layer, block in enumerate(model.blocks) if get_parent_path(block.path) == parent_path]
        if not isinstance(parent, MODULE_LIST_TYPES) or len(parent) != len(layers):
            raise TypeError(f"{parent_path} is not a list of blocks.")
        parent._modules.clear()
        parent.extend([block for layer, block in zip(order, ordered_blocks, strict=True) if layer in layers])
    if hasattr(config := getattr(module, "config", None), "get_text_config"):
        shorten_config(config, model, order)


def shorten_config(config: Any, model: Model, layers: Sequence[int]) -> None:
    """Modifies a transformers config to describe only `layers`. Per-layer lists, such as attention types, follow."""
    config = config.get_text_config() if model.text else getattr(config, "vision_config", config)
    if hasattr(config, "depths"):
        config.depths = count_blocks_by_stage(model, layers)
        return
    if hasattr(config, "stage_names"):  # a ViT that can be a backbone names each block as a stage
        config.stage_names = ["stem", *(f"stage{index + 1}" for index in range(len(layers)))]
        config.out_features = config.stage_names[-1:]
    for name, value in list(vars(config).items()) if model.text else ():
        if isinstance(value, list) and len(value) == model.depth and name != "architectures" and "token" not in name:
            setattr(config, name, [value[layer] for layer in layers])
    if hasattr(config, "attention_types"):  # GPT-Neo also stores the list run-length encoded
        config.attention_types = [[[attention_type], 1] for attention_type in config.attention_layers]
    config.num_hidden_layers = len(layers)
