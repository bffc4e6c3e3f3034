"""Defines `Network`, which hooks the activations of a module and replays its blocks in any order."""

import difflib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import cached_property, partial
from itertools import chain
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from cutaway.backends.devices import get_device_tuning_parameters
from cutaway.backends.kernels import enable_onednn_linear
from cutaway.backends.memory import MemoryBudget
from cutaway.backends.precision import disable_tf32
from cutaway.errors import CutawayError, UnsupportedModelError, raise_unless
from cutaway.hooks.blocks import find_blocks_and_surrounding_calls, list_preceding_calls
from cutaway.hooks.cache import Cache, RecordedRun, collect_recorded_runs
from cutaway.hooks.graph import TracedGraph
from cutaway.hooks.manager import (
    Hook,
    HookCallback,
    disable_shortcuts,
    list_shortcut_modules,
    patch_forward,
)
from cutaway.hooks.outputs import call_module
from cutaway.hooks.projections import ProjectionHookManager, find_token_embedding, locate_module_sites
from cutaway.hooks.replay import ReplayExecutor, ReplayPlan, Variant, build_replay_plan, count_possibly_stateful_edits
from cutaway.hooks.sites import EMBED, RESID_POST, RESULT, Site, Z
from cutaway.hooks.stacking import Inputs
from cutaway.hooks.sweep import MemoryEstimator, SweepRunner, split_outputs
from cutaway.hooks.validation import (
    is_stacking_equivalent,
    outputs_match,
    validate_block_replay,
    validate_identity_hooks,
)

Value = TypeVar("Value")


class Network:
    """Wraps a module as a residual stream that passes through a sequence of blocks with named hook points.

    Args:
        module: The module to instrument. It is unmodified outside this class's calls and `with` blocks.
        example: A small input on which to trace `module`: a tensor, or a mapping of keyword arguments.
        blocks: The module paths of the blocks, or the path of their list. By default they are detected by tracing.
        forward: Runs `module` on inputs and returns one tensor. By default, calls `module` and extracts its logits.

    Raises:
        CutawayError: If `blocks` names a module that does not exist, does not run, or contains another block.
        UnsupportedModelError: If no residual block is detected, or identity hooks change the output.
    """

    active_networks: ClassVar[dict[nn.Module, "Network"]] = {}  # by module, while inside a `hooks` block

    def __init__(
        self,
        module: nn.Module,
        example: Inputs,
        blocks: Sequence[str] | None = None,
        forward: Callable[[Any], Tensor] | None = None,
    ) -> None:
        self.module, self.example = module, example
        self.forward = forward or partial(call_module, module)
        self.block_paths, self._shortcut_modules = blocks, list_shortcut_modules(module)
        with self.configure_inference():
            native_graph = TracedGraph(module, self.forward, self.move_to_device(example))
            graph, block_calls, self.blocks = find_blocks_and_surrounding_calls(native_graph, blocks)
        outer_stem_calls, end_index = list_preceding_calls(graph.root, block_calls[0]), block_calls[-1].end_index
        self.readout_calls = [call for call in graph.root.list_descendants() if call.start_index >= end_index]
        # What turns the last block's stream into the output, the latest operation first.
        self.readout_operations = graph.list_ancestors(graph.root.output.node_index, end_index)
        self.computes_loss = any(node.name in ("cross_entropy", "nll_loss") for node in graph.nodes)
        output_node = graph.root.output.node_index
        self.unused_layers = [
            layer
            for layer, call in enumerate(block_calls)
            if output_node is not None and output_node < call.start_index
        ]
        self.output_shape = tuple(graph.output.shape)  # for `example`
        self.has_nan_output = bool(graph.output.isnan().any())
        self._module_call_counts = Counter(call.module for call in graph.root.list_descendants())
        self.stem_calls = [inner_call for call in outer_stem_calls for inner_call in (*call.list_descendants(), call)]
        self._cacheable_stem_modules = [
            call.module for call in outer_stem_calls if self._module_call_counts[call.module] == 1
        ]
        manager = self._hook_manager = ProjectionHookManager(module, self.blocks, self._shortcut_modules)
        manager.module_sites = [
            locate_module_sites(graph, *pair) for pair in zip(block_calls, self.blocks, strict=True)
        ]
        manager.token_embedding = find_token_embedding(graph, self.stem_calls, self.blocks[0])
        self.sites = {EMBED: Site(EMBED, None if manager.token_embedding else 0, EMBED)} | {
            f"blocks.{layer}.{kind}": Site(f"blocks.{layer}.{kind}", layer, kind)
            for layer, block in enumerate(self.blocks)
            for kind in (*block.sites[:-1], *manager.module_sites[layer], RESID_POST)
        }
        self._validated_result_layers: set[int] = set()
        self._active_caches: list[Cache] = []  # of the enclosing `record` blocks
        self._is_replay_validated = False
        validate_identity_hooks(self, native_graph.output)

    @property
    def depth(self) -> int:
        """The number of blocks."""
        return len(self.blocks)

    @property
    def is_replaying(self) -> bool:
        """Whether a replay is running. A replay does not restore state that a hook passes between blocks."""
        return self._hook_manager.dispatch_block != self._hook_manager.run_block

    @property
    def device(self) -> torch.device:
        """The device of the first parameter that is not on the meta device. Inputs are moved to it."""
        devices = (weight.device for weight in self.module.parameters() if not weight.is_meta)
        return next(devices, torch.device("cpu"))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the first floating-point parameter, or float32 if there is none."""
        return next((weight.dtype for weight in self.module.parameters() if weight.is_floating_point()), torch.float32)

    @cached_property
    def memory_estimator(self) -> MemoryEstimator:
        return MemoryEstimator(self.blocks, self.example, self.output_shape, self.dtype.itemsize)

    @contextmanager
    def configure_inference(self) -> Iterator[None]:
        """Enables evaluation mode and disables autocast and TF32, so that the module computes in its `dtype`."""
        with eval_mode(self.module), disable_tf32(), disable_shortcuts(self._shortcut_modules), ExitStack() as stack:
            if torch.amp.is_autocast_available(device_type := self.device.type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
            if unwrapped_forward := vars(self.module).get("_original_forward"):  # Accelerate adds autocast
                stack.enter_context(patch_forward(self.module, unwrapped_forward))
            yield

    def move_to_device(self, inputs: Inputs) -> Any:
        """Returns `inputs` on `device`, with floating-point tensors cast to `dtype`."""
        if isinstance(inputs, Tensor):
            return inputs.to(self.device, self.dtype if inputs.is_floating_point() else None)
        return {name: self.move_to_device(tensor) for name, tensor in inputs.items()}

    def __call__(
        self, inputs: Inputs, *, order: Sequence[int] | None = None, stop: int | None = None, grad: bool = False
    ) -> Tensor:
        """Runs a forward pass in evaluation mode, without autocast or TF32.

        Args:
            inputs: A tensor, or a mapping of keyword arguments. It is moved to `device`.
            order: The indices of the blocks to run. Omitted blocks are deleted, and an index may repeat.
            stop: The index of the last block to run.
            grad: Record the autograd graph.

        Returns:
            The logits, or the final features if the model has no head. With `stop`, the residual stream after
            that block.

        Raises:
            CutawayError: If a block index is out of range, or the blocks' shapes are incompatible with `order`.
            UnsupportedModelError: If `order` is given and the blocks cannot be replayed.
        """
        run_pass = partial(self._run_forward, self.move_to_device(inputs), grad)
        if order is not None:
            run_pass = partial(self._build_replay([self.plan_variant(Variant(order))]).run_plans, range(1), run_pass)
        if stop is None:
            return run_pass()

        def stop_forward(stream: Tensor, site: Site) -> None:
            raise _StopForward(stream)

        try:
            with self.hooks({f"blocks.{stop}.{RESID_POST}": stop_forward}):
                return run_pass()
        except _StopForward as stop_signal:
            return stop_signal.args[0]

    def sweep(self, inputs: Inputs, variants: Sequence[Variant], *, stack_size: int | None = None) -> Iterator[Tensor]:
        """Runs several variants of the model on the same inputs.

        A prefix that variants have in common runs once, and small batches are stacked along the batch axis. Two edits
        are equal if they are the same function at the same hook point. An edit receives only its variant's rows.

        Args:
            inputs: A tensor, or a mapping of keyword arguments.
            variants: The block order and edits of each run.
            stack_size: The maximum number of variants in one forward pass; free memory may lower it. By default, a
                variant with several edits runs unstacked, because its edits might pass state to one another.

        Returns:
            A lazy iterator over the outputs, in the order of `variants`.

        Raises:
            CutawayError: If a variant is incompatible with the blocks' shapes, or `stack_size` is less than 1.
            UnsupportedModelError: If an edit's hook point does not exist, or the blocks cannot be replayed.
        """
        plans = [self.plan_variant(variant) for variant in variants]
        return chain.from_iterable(self.map_stacks(inputs, plans, split_outputs, stack_size=stack_size))

    def record_sweep(
        self,
        inputs: Inputs,
        variants: Sequence[Variant],
        *names: str,
        loss: Callable[[Tensor], Tensor] | None = None,
        stack_size: int | None = None,
    ) -> Iterator[RecordedRun]:
        """Runs variants as `sweep` does, and records each one's activations and, optionally, gradients.

        Args:
            inputs: A tensor, or a mapping of keyword arguments.
            variants: The block order and edits of each run.
            names: The hook points to record, which may contain `*`. Module paths are not supported.
            loss: Maps one variant's output to a scalar. If given, each result's `gradients` holds the gradient of
                that variant's loss at every recorded hook point. Each stack takes one backward pass.
            stack_size: The maximum number of variants in one forward pass, as for `sweep`.

        Returns:
            A lazy iterator over each variant's `output`, `cache` and `gradients`, in the order of `variants`.

        Raises:
            CutawayError: If a name is a module path, if `loss` is given in inference mode or does not return a
                scalar, or for any reason that `sweep` lists.
        """
        raise_unless(
            not (loss and torch.is_inference_mode_enabled()),
            "`loss` needs gradients, which torch.inference_mode disables.",
        )
        sites = [site for name in names for site in self._match_sites(name, in_blocks=True)]
        for site in sites:
            raise_unless(
                site.layer is not None, f"`names` must select hook points of blocks, not the module {site.name}."
            )
        caches = [Cache(grad=loss is not None) for _ in variants]
        plans = [
            self.plan_variant(variant, [Hook(site, cache.make_recorder()) for site in dict.fromkeys(sites)])
            for variant, cache in zip(variants, caches, strict=True)
        ]
        edit_counts = [len(self._resolve_hooks(variant.edits, in_blocks=True)) for variant in variants]
        collect_runs = partial(collect_recorded_runs, caches, loss)
        stacks = self.map_stacks(
            inputs, plans, collect_runs, stack_size=stack_size, grad=bool(loss), edit_counts=edit_counts
        )
        return chain.from_iterable(stacks)

    def map_stacks(
        self,
        inputs: Inputs,
        plans: Sequence[ReplayPlan],
        consume: Callable[[range, Tensor], Value],
        *,
        stack_size: int | None = None,
        grad: bool = False,
        edit_counts: Sequence[int] | None = None,
        budget: MemoryBudget | None = None,
    ) -> Iterator[Value]:
        """Yields `consume(indices, output)` for each stack of `plans`, with outputs concatenated along the batch axis.

        The first plan always runs unstacked. A `budget` that is reused stays lowered by earlier out-of-memory errors.
        """
        raise_unless(stack_size is None or stack_size >= 1, f"`stack_size` must be at least 1, got {stack_size}.")
        self.validate_replay()
        inputs, forward = self.move_to_device(inputs), partial(self._run_forward, grad=grad)

        def run_stacks() -> Iterator[Value]:
            if self._active_caches:  # a cache must hold one complete variant, so no prefix is reused
                for index, plan in enumerate(plans):
                    for cache in self._active_caches:
                        cache.clear()
                    yield consume(
                        range(index, index + 1),
                        self._build_replay([plan]).run_plans(range(1), partial(forward, inputs)),
                    )
                return
            max_size = self._choose_stack_size(inputs, stack_size) if len(plans) > 2 else 1
            sweep = SweepRunner(self._build_replay(plans, may_stack=max_size > 1), forward, inputs, consume)
            if max_size == 1:
                yield from sweep.run_unstacked()
                return
            stackable = [
                bool(stack_size) or edit_count <= 1
                for edit_count in edit_counts or map(count_possibly_stateful_edits, plans)
            ]
            variant_bytes = self.memory_estimator.estimate_bytes(inputs, grad)
            yield from sweep.run_stacked(stackable, max_size, budget or MemoryBudget(self.device), variant_bytes)

        return run_stacks()

    def validate_replay(self) -> None:
        """Checks once that the blocks can be replayed. Must be called before any `forward` method is patched.

        Raises:
            UnsupportedModelError: If a replay differs from the native forward pass.
        """
        if not self._is_replay_validated:
            self._is_replay_validated = True
            try:
                with self.suspend_hooks():
                    validate_block_replay(self)
            except BaseException:
                self._is_replay_validated = False
                raise

    def plan_variant(self, variant: Variant, recorders: Sequence[Hook] = ()) -> ReplayPlan:
        """Returns the replay steps of `variant`, without running the model.

        `recorders` run after the variant's edits. Those in blocks that the variant deletes are dropped.

        Raises:
            CutawayError: If `variant` is incompatible with the blocks' shapes.
        """
        active_recorders = [hook for hook in recorders if variant.order is None or hook.site.layer in variant.order]
        return build_replay_plan(
            self.blocks, variant.order, [*self._resolve_hooks(variant.edits, in_blocks=True), *active_recorders]
        )

    @contextmanager
    def hooks(self, callbacks: Mapping[str, HookCallback], *, optional: bool = False) -> Iterator[None]:
        """Registers hooks for the duration of a `with` block. They also run when `module` is called directly.

        Args:
            callbacks: Maps a hook point's name to `callback(value, site)`, which returns a tensor to replace the
                activation, or None to leave it unchanged. A name may contain `*`, or be a module path, which selects
                that module's output.
            optional: Allow hooks that no forward pass calls.

        Returns:
            A context manager that removes the hooks on exit.

        Raises:
            CutawayError: If a block index is out of range, another `Network` has hooks on `module`, a callback
                returns an invalid value, or a hook was never called and `optional` is false.
            UnsupportedModelError: If a name matches no hook point or module.
        """
        hooks = self._resolve_hooks(callbacks)
        with ExitStack() as stack:
            if self.module not in self.active_networks:
                self.active_networks[self.module] = self
                stack.callback(self.active_networks.pop, self.module)
            raise_unless(
                self.active_networks[self.module] is self,
                "This module already has hooks from another cutaway.load() result. Use that model instead.",
            )
            stack.enter_context(self._hook_manager.register_hooks(hooks))
            yield
        uncalled_names = [hook.site.name for hook in hooks if not hook.has_fired]
        raise_unless(
            optional or not uncalled_names, f"No forward pass reached the hook at {', '.join(uncalled_names[:3])}."
        )

    @contextmanager
    def record(self, *names: str, grad: bool = False) -> Iterator[Cache]:
        """Records the activations of the last forward pass inside a `with` block.

        Args:
            names: Hook points, which may contain `*`, or module paths.
            grad: Record the autograd graph, for `cache.gradients(loss)`.

        Returns:
            A context manager that yields a `Cache` with a copy of each activation.

        Raises:
            CutawayError: If `grad` is set in inference mode, if a named module runs more than once in a forward
                pass, or for any reason that `hooks` lists.
        """
        raise_unless(
            not (grad and torch.is_inference_mode_enabled()),
            "`grad=True` needs gradients, which torch.inference_mode disables.",
        )
        cache = Cache(grad)
        for hook in self._resolve_hooks(dict.fromkeys(names, cache.store_activation)):
            is_module_path = hook.site.name not in self.sites
            call_count = self._module_call_counts[self.module.get_submodule(hook.site.name)] if is_module_path else 1
            raise_unless(
                call_count < 2,
                f"Module {hook.site.name} runs {call_count} times in a forward pass. "
                "Record a block's hook point, or use hooks().",
            )
        enclosing_caches = self._active_caches
        try:
            self._active_caches = [*enclosing_caches, cache]
            with self.hooks(dict.fromkeys(names, cache.store_activation)):
                yield cache
        finally:
            self._active_caches = enclosing_caches

    def list_sites(self, *names: str) -> list[Site]:
        """Returns the distinct hook points that `names` select. See `hooks` for the names and the errors."""
        return list(dict.fromkeys(site for name in names for site in self._match_sites(name)))

    @contextmanager
    def suspend_hooks(self) -> Iterator[None]:
        """Disables the hooks and caches of enclosing `with` blocks, so that they do not observe an internal pass."""
        saved_state = self._hook_manager.hooks, self._active_caches
        try:
            self._hook_manager.hooks, self._active_caches = [], []
            yield
        finally:
            self._hook_manager.hooks, self._active_caches = saved_state

    def _run_forward(self, inputs: Inputs, grad: bool) -> Tensor:
        self._hook_manager.call_counts.clear()
        grad = grad or any(cache.requires_grad for cache in self._active_caches)
        with self.configure_inference(), torch.set_grad_enabled(grad), enable_onednn_linear():
            return self.forward(inputs)

    def _build_replay(self, plans: Sequence[ReplayPlan], may_stack: bool = False) -> ReplayExecutor:
        self.validate_replay()
        return ReplayExecutor(self._hook_manager, self._cacheable_stem_modules, plans, may_stack)

    def _choose_stack_size(self, inputs: Inputs, requested_size: int | None) -> int:
        """Returns the maximum number of variants per pass: 1 inside `hooks`, whose callbacks expect one variant."""
        backend = get_device_tuning_parameters(self.device)
        efficient_size = backend.max_stack_elements // self.memory_estimator.count_largest_stream_elements(inputs)
        if (
            requested_size == 1
            or efficient_size < backend.min_stack_size
            or self._hook_manager.hooks
            or not self._can_stack
        ):
            return 1
        return min(requested_size or efficient_size, efficient_size)

    @cached_property
    def _can_stack(self) -> bool:
        def build_sweep(plans: Sequence[ReplayPlan]) -> SweepRunner[Sequence[Tensor]]:
            forward = partial(self._run_forward, grad=False)
            return SweepRunner(
                self._build_replay(plans, may_stack=True), forward, self.move_to_device(self.example), split_outputs
            )

        return is_stacking_equivalent(self, build_sweep)

    def _resolve_hooks(self, callbacks: Mapping[str, HookCallback], in_blocks: bool = False) -> list[Hook]:
        return [
            Hook(site, callback) for name, callback in callbacks.items() for site in self._match_sites(name, in_blocks)
        ]

    def _validate_result_sites(self, layers: set[int]) -> None:
        """Checks once per layer that zeroing the first head's result equals zeroing its z."""

        def run_without_first_head(layer: int, kind: str) -> Tensor:
            def zero_first_head(value: Tensor, site: Site) -> Tensor:
                return torch.cat([value[:, :, :1] * 0, value[:, :, 1:]], 2)

            hook = Hook(self.sites[f"blocks.{layer}.{kind}"], zero_first_head)
            with self.suspend_hooks(), self._hook_manager.register_hooks([hook]):
                return self(self.example, stop=layer)

        for layer in sorted(layers - self._validated_result_layers):
            if not outputs_match(run_without_first_head(layer, RESULT), run_without_first_head(layer, Z), self.dtype):
                raise UnsupportedModelError(
                    f"{self.blocks[layer].path} has no {RESULT}: its output projection reorders the heads."
                )
            self._validated_result_layers.add(layer)

    def _match_sites(self, name: str, in_blocks: bool = False) -> list[Site]:
        """Returns the hook points that `name` selects, as an exact name, a glob pattern or a module path.

        With `in_blocks`, a pattern does not match `hook_embed`.
        """
        if name in self.sites:
            matches = [self.sites[name]]
        else:  # the heads' results are as large as one stream per head, so a wildcard must name them
            sites = (site for site in self.sites.values() if site.kind != RESULT or "result" in name)
            matches = [
                site for site in sites if fnmatchcase(site.name, name) and not (in_blocks and site.kind == EMBED)
            ]
        if matches:
            self._validate_result_sites({site.layer or 0 for site in matches if site.kind == RESULT})
            return matches
        if name in dict(self.module.named_modules(remove_duplicate=False)):
            return [Site(name, None, "output")]
        layer_text = name.split(".")[1] if name.startswith("blocks.") else ""
        if layer_text.lstrip("-").isdigit() and not 0 <= int(layer_text) < self.depth:
            raise CutawayError(f"There is no hook point {name}: the model has blocks 0 to {self.depth - 1}.")
        closest_names = ", ".join(difflib.get_close_matches(name, self.sites, cutoff=0))
        raise UnsupportedModelError(
            f"{type(self.module).__name__} has no hook point {name}. The closest are {closest_names}."
        )


class _StopForward(Exception):
    """Ends a forward pass early. Its argument is the residual stream at that point."""


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    """Puts `module` in evaluation mode, and restores each submodule's `training` flag on exit."""
    training_flags = {submodule: submodule.training for submodule in module.modules()}
    training_modules = [submodule for submodule, was_training in training_flags.items() if was_training]

    def restore_flags() -> None:
        for submodule in training_modules:
            # An override such as LeViT's clears the module's evaluation-mode cache.
            if type(submodule).train is not nn.Module.train:
                submodule.train()
        for submodule, was_training in training_flags.items() if training_modules else ():
            submodule.training = was_training

    try:
        for submodule in training_modules:
            submodule.training = False
        yield
    finally:
        try:
            restore_flags()
        except KeyboardInterrupt:
            restore_flags()
            raise
