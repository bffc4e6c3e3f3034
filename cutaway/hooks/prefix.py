"""Runs a causal model's blocks on the last tokens only, with the earlier keys and values from a recorded pass.

An edit at position p leaves all earlier positions unchanged, so a variant need not compute them. The model's own
`forward` still sees whole inputs: the stream is truncated before the first block, and completed after the last.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from cutaway.backends.memory import is_out_of_memory
from cutaway.hooks.graph import CallArguments, extract_stream, get_operation_kind, patch_attribute, replace_stream
from cutaway.hooks.manager import patch_forward
from cutaway.hooks.network import Network
from cutaway.hooks.sites import RESID_POST, K, Q
from cutaway.hooks.validation import outputs_match

MIN_COMPUTED_TOKENS = 2  # for a single query, attention modules take decoding shortcuts with other layouts
ATTENTION_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
AttentionFunction = Callable[[Callable[..., Tensor], dict[str, Any]], Tensor]


class _AttentionRedirect(TorchFunctionMode):
    """Replaces each call of `scaled_dot_product_attention` with `attend(kernel, keyword arguments)`."""

    def __init__(self, attend: AttentionFunction) -> None:
        super().__init__()
        self.attend = attend

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if get_operation_kind(function) != "fused":
            return function(*args, **kwargs or {})
        return self.attend(function, dict(zip(ATTENTION_PARAMETERS, args, strict=False)) | dict(kwargs or {}))


class PrefixCache:
    """The keys, values, attention masks and final stream of one forward pass. Check `can_skip_prefix` first."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.attention_arguments: dict[int, dict[str, Any]] = {}
        self.final_stream = torch.empty(0, 0)

    @contextmanager
    def record_pass(self) -> Iterator[None]:
        """Records the one forward pass inside the `with` block, which must enclose any hooks."""

        def record_attention(layer: int, kernel: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
            self.attention_arguments[layer] = arguments
            return kernel(**arguments)

        def record_stream(stream: Tensor) -> Tensor:
            self.final_stream = stream.clone()
            return stream

        with self._wrap_blocks(record_attention, lambda call: call, lambda stream: stream, record_stream):
            yield

    def clamp_start(self, start: int) -> int:
        """Returns the first token that `skip_tokens(start)` computes; 0 if no pass was recorded."""
        return max(min(start, self.final_stream.shape[1] - MIN_COMPUTED_TOKENS), 0)

    @contextmanager
    def skip_tokens(self, start: int) -> Iterator[None]:
        """Skips the tokens before `start` in each pass inside the `with` block, which must enclose any hooks.

        The inputs must equal the recorded ones before `start`, and may be tiled along the batch axis. Hooks get all
        keys and values, but only the remaining tokens of every other activation.
        """
        if not (start := self.clamp_start(start)):
            yield
            return
        token_count = self.final_stream.shape[1]
        masks = {layer: self._build_mask(arguments, start) for layer, arguments in self.attention_arguments.items()}

        def attend_to_prefix(layer: int, kernel: Callable[..., Tensor], arguments: dict[str, Any]) -> Tensor:
            recorded, mask = self.attention_arguments[layer], masks[layer]
            if len(mask) > 1:
                mask = mask.repeat(len(arguments["query"]) // len(mask), 1, 1, 1)
            operands = {name: prepend_tokens(recorded[name], arguments[name], start) for name in ("key", "value")}
            return kernel(**arguments | operands | {"attn_mask": mask, "is_causal": False})

        def truncate_positions(tensor: Tensor) -> Tensor:
            """Truncates position ids and rotary tables. The stream is already truncated, and masks are replaced."""
            axes = [axis for axis in (1, 0) if axis < tensor.ndim < 4 and tensor.shape[axis] == token_count]
            return tensor.narrow(axes[0], start, token_count - start) if axes else tensor

        def truncate_arguments(call: CallArguments) -> CallArguments:
            key = call.find_stream_key() or 0
            return tree_map_only(Tensor, truncate_positions, call).replace_argument(key, call.get(key))

        def complete_stream(stream: Tensor) -> Tensor:
            return prepend_tokens(self.final_stream, stream, start)

        estimator: Any = self.network.memory_estimator
        with (
            self._wrap_blocks(attend_to_prefix, truncate_arguments, lambda stream: stream[:, start:], complete_stream),
            patch_attribute(estimator, "computed_fraction", 1 - start / token_count),
        ):
            yield

    @staticmethod
    def _build_mask(arguments: dict[str, Any], start: int) -> Tensor:
        """Returns the (batch or 1, head or 1, query, key) mask of the queries from `start` on."""
        key, mask = arguments["key"], arguments.get("attn_mask")
        if mask is None:
            mask = torch.ones(key.shape[-2], key.shape[-2], dtype=torch.bool, device=key.device).tril()
        mask = mask[(None,) * (4 - mask.ndim)]
        return mask.expand(-1, -1, key.shape[-2], -1)[:, :, start:].contiguous()

    @contextmanager
    def _wrap_blocks(
        self,
        attend: Callable[..., Tensor],
        edit_arguments: Callable[[CallArguments], CallArguments],
        edit_first_input: Callable[[Tensor], Tensor],
        edit_last_output: Callable[[Tensor], Tensor],
    ) -> Iterator[None]:
        def run_block(forward: Callable[..., Any], layer: int, /, *args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                call = edit_arguments(CallArguments(args, kwargs))
            with _AttentionRedirect(partial(attend, layer)):
                return forward(*call.args, **call.kwargs)

        def enter_blocks(module: nn.Module, args: Any, kwargs: Any) -> Any:
            call = CallArguments(args, kwargs)
            key = call.find_stream_key() or 0
            return tuple(call.replace_argument(key, edit_first_input(call.get(key)).contiguous()))

        def exit_blocks(module: nn.Module, args: Any, output: Any) -> Any:
            return replace_stream(output, edit_last_output(extract_stream(output)))

        modules = [block.module for block in self.network.blocks]
        with ExitStack() as stack:
            for layer, module in enumerate(modules):
                stack.enter_context(patch_forward(module, partial(run_block, module.forward, layer)))
            stack.enter_context(modules[0].register_forward_pre_hook(enter_blocks, with_kwargs=True))
            stack.enter_context(modules[-1].register_forward_hook(exit_blocks))
            yield


def prepend_tokens(recorded: Tensor, suffix: Tensor, start: int) -> Tensor:
    """Prepends the first `start` tokens (axis -2) of `recorded` to each copy of its batch in `suffix`."""
    copies, prefix = suffix.unflatten(0, (-1, len(recorded))), recorded[..., :start, :]
    return torch.cat([prefix.expand(len(copies), *prefix.shape), copies], -2).flatten(0, 1)


def can_skip_prefix(network: Network) -> bool:
    """Returns whether `PrefixCache` reproduces the queries, keys and stream of a causal `network` on its example.

    It does not if attention is not fused, if a block derives positions from its input's shape, or if anything else
    mixes tokens. It is also ruled out while the user has hooks on the model, since those expect every token.
    """
    blocks = network.blocks
    if (
        network.module in network.active_networks
        or any(module._forward_hooks or module._forward_pre_hooks for module in network.module.modules())
        or len({block.module for block in blocks}) < len(blocks)
        or any(block.stage or block.head_locators or Q not in block.site_locators for block in blocks)
    ):
        return False
    network.validate_replay()
    _ = network._can_stack  # cached now, because it would run the example through a cache of other inputs
    prefix, names = PrefixCache(network), [f"*.{site}" for site in (Q, K, RESID_POST)]
    try:
        with prefix.record_pass(), network.record(*names) as expected:
            network(network.example)
        if len(prefix.attention_arguments) < len(blocks):
            return False
        with prefix.skip_tokens(prefix.final_stream.shape[1] // 2), network.record(*names) as actual:
            network(network.example)
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        return False
    tolerance = max(1e-4, 4 * torch.finfo(network.dtype).eps)
    return all(
        outputs_match(value, expected[name][:, -value.shape[1] :], torch.float32, tolerance)
        for name, value in actual.items()
    )
