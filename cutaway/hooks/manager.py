"""Attaches hooks to a module for the duration of a `with` block, and dispatches its block calls."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cutaway.errors import CutawayError, raise_unless
from cutaway.hooks.attention import ChunkedReader, HookRunner, PatternMode, run_separate_heads
from cutaway.hooks.blocks import Block
from cutaway.hooks.conventions import redirect_native_calls
from cutaway.hooks.graph import CallArguments, extract_stream, patch_attribute, replace_stream
from cutaway.hooks.interceptor import OperationInterceptor, disable_interception
from cutaway.hooks.sites import NEURONS, PATTERN, RESID_POST, RESID_PRE, SCORES, Site

HookCallback = Callable[[Tensor, Site], Tensor | None]


@dataclass(eq=False)
class Hook:
    """Binds a callback to a hook point, and validates the tensor that the callback returns."""

    site: Site
    callback: HookCallback
    has_fired: bool = False

    def __call__(self, value: Tensor) -> Tensor:
        self.has_fired = True
        replacement = self.callback(value, self.site)
        if replacement is None:
            return value
        if not isinstance(replacement, Tensor):
            raise CutawayError(
                f"The hook at {self.site.name} returned a {type(replacement).__name__}, not a tensor or None."
            )
        if replacement.shape != value.shape and self.site.kind not in (RESID_PRE, RESID_POST):
            raise CutawayError(
                f"The hook at {self.site.name} returned shape {tuple(replacement.shape)}, "
                f"expected {tuple(value.shape)}."
            )
        return replacement.to(value, copy=True)  # the model may later modify it in place


def patch_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replaces `module.forward` on the instance for the duration of a `with` block."""
    return patch_attribute(module, "forward", forward)


@contextmanager
def override_requires_grad(module: nn.Module, requires_grad: bool) -> Iterator[None]:
    """Sets `requires_grad` on the floating-point parameters of `module` inside the `with` block."""
    with ExitStack() as stack:
        for parameter in module.parameters():
            if parameter.is_floating_point() and parameter.requires_grad != requires_grad:
                raise_unless(
                    not parameter.is_inference(),
                    "Cannot backpropagate through weights that were created in inference mode.",
                )
                stack.callback(parameter.requires_grad_, not requires_grad)
                parameter.requires_grad_(requires_grad)
        yield


def freeze_parameters(module: nn.Module) -> AbstractContextManager[None]:
    """Disables weight gradients inside the `with` block, since only activation gradients are needed."""
    return override_requires_grad(module, False)


def list_shortcut_modules(module: nn.Module) -> list[nn.Module]:
    """Returns the submodules that `disable_shortcuts` must know about: compiled ones, and torch's encoders."""
    return [
        submodule
        for submodule in module.modules()
        if isinstance(submodule, nn.TransformerEncoder) or is_compiled(submodule)
    ]


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")


@contextmanager
def disable_shortcuts(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Runs compiled code eagerly, and keeps `nn.TransformerEncoder` from turning its stream into a nested tensor."""
    with ExitStack() as stack:
        if any(map(is_compiled, modules)):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in modules:
            if isinstance(module, nn.TransformerEncoder):
                stack.enter_context(patch_attribute(module, "use_nested_tensor", False))
        yield


class HookManager:
    """Intercepts a model's block calls. The model's `forward` still determines their order and arguments."""

    def __init__(self, module: nn.Module, blocks: Sequence[Block], shortcut_modules: Sequence[nn.Module]) -> None:
        self.module, self.blocks, self.shortcut_modules = module, blocks, shortcut_modules
        self.hooks: list[Hook] = []
        self.dispatch_block: Callable[[int, CallArguments], Any] = self.run_block  # replaced during a replay
        self.original_forwards: Mapping[nn.Module, Callable[..., Any]] = {}
        self.call_counts: Counter[nn.Module] = Counter()

    @contextmanager
    def patch_blocks(self) -> Iterator[None]:
        """Routes every block call through `dispatch_block`. Reentrant."""
        if self.original_forwards:
            yield
            return
        with ExitStack() as stack:
            stack.callback(setattr, self, "original_forwards", {})
            self.original_forwards = {block.module: block.module.forward for block in self.blocks}
            self.call_counts.clear()
            stack.enter_context(disable_shortcuts(self.shortcut_modules))
            stack.enter_context(redirect_native_calls(list(self.original_forwards)))
            stack.enter_context(self.module.register_forward_pre_hook(lambda *_: self.call_counts.clear()))
            for module in self.original_forwards:
                layers = [layer for layer, block in enumerate(self.blocks) if block.module is module]
                stack.enter_context(patch_forward(module, partial(self._handle_block_call, module, layers)))
            yield

    @contextmanager
    def register_hooks(self, hooks: Sequence[Hook]) -> Iterator[None]:
        with self.patch_blocks(), ExitStack() as stack:
            for hook in hooks:
                self.hooks.append(hook)
                stack.callback(self.hooks.remove, hook)
                if hook.site.layer is None:
                    module = self.module.get_submodule(hook.site.name)
                    stack.enter_context(module.register_forward_hook(partial(self._run_output_hook, hook)))
            yield

    def _run_output_hook(self, hook: Hook, module: nn.Module, args: Any, output: Any) -> Any:
        with disable_interception():
            return replace_stream(output, hook(extract_stream(output))) if hook in self.hooks else None

    def _handle_block_call(self, module: nn.Module, layers: list[int], /, *args: Any, **kwargs: Any) -> Any:
        # Blocks are identified by call count, because ALBERT calls one module as twelve blocks.
        layer = layers[self.call_counts[module] % len(layers)]
        self.call_counts[module] += 1
        return self.dispatch_block(layer, CallArguments(args, kwargs))

    def run_block(self, layer: int, call: CallArguments, edits: Sequence[Hook] = ()) -> Any:
        """Calls block `layer`. At each hook point, runs `edits` and then the registered hooks."""
        block = self.blocks[layer]
        hooks = [*edits, *(hook for hook in self.hooks if hook.site.layer == layer)]
        if not hooks:
            return self.original_forwards[block.module](*call.args, **call.kwargs)

        def run_hooks(kind: str, value: Tensor) -> Tensor:
            for hook in hooks:
                if hook.site.kind == kind:
                    value = hook(value)
            return value

        stream_key = call.find_stream_key() or 0
        call = call.replace_argument(stream_key, run_hooks(RESID_PRE, call.get(stream_key)))
        accepts_chunks = [
            isinstance(hook.callback, ChunkedReader) for hook in hooks if hook.site.kind in (SCORES, PATTERN)
        ]
        pattern_mode: PatternMode = "none" if not accepts_chunks else "chunked" if all(accepts_chunks) else "full"
        pattern_mode = "full" if accepts_chunks and block.head_locators else pattern_mode
        hooked_sites = {hook.site.kind for hook in hooks}

        def run_pass(handle_activation: HookRunner) -> Any:
            interceptor = OperationInterceptor(
                block, hooked_sites, pattern_mode, handle_activation, call.get(stream_key)
            )
            with ExitStack() as stack:
                if block.down_projection and NEURONS in hooked_sites:
                    stack.enter_context(block.down_projection.register_forward_pre_hook(interceptor.run_neuron_hooks))
                if interceptor.sites_by_operation:
                    stack.enter_context(interceptor)
                output = self.original_forwards[block.module](*call.args, **call.kwargs)
            interceptor.validate_addition_count()
            return output

        if block.head_locators:
            output = run_separate_heads(run_pass, run_hooks, hooked_sites, block.head_count)
        else:
            output = run_pass(run_hooks)
        return replace_stream(output, run_hooks(RESID_POST, extract_stream(output)))
