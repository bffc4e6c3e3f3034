"""Speeds up convolutional networks by fusing each BatchNorm into the preceding convolution.

The fused weights are copies that are used for the duration of a `with` block. The module's parameters are not modified.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from cutaway.backends.kernels import TunedConvolution
from cutaway.hooks.graph import TracedGraph
from cutaway.hooks.manager import patch_forward
from cutaway.hooks.network import Network
from cutaway.hooks.validation import outputs_match


class ConvBatchNormFusion:
    """Fuses the weights at first use and caches them. Create a new instance after the weights change."""

    def __init__(self, network: Network) -> None:
        self.network = network

    @cached_property
    def fused_forwards(self) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
        """The replacement `forward` of each fused module. Empty if fusion would change the model's output."""
        network = self.network
        if network.dtype != torch.float32 or not any(
            type(submodule) is nn.BatchNorm2d for submodule in network.module.modules()
        ):
            return {}
        with network.suspend_hooks(), torch.inference_mode(False):  # the fused weights must support autograd
            with network.configure_inference():
                graph = TracedGraph(network.module, network.forward, network.move_to_device(network.example))
            forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
            for convolution, norm in find_fusable_pairs(graph):
                forwards |= {
                    convolution: fuse_conv_batch_norm(convolution, norm),
                    norm: lambda feature_maps: feature_maps,
                }
            try:
                with patch_forwards(forwards):
                    preserves_output = outputs_match(network(network.example), graph.output, network.dtype, 1e-4)
            except RuntimeError:  # `view` fails on channels-last tensors
                preserves_output = False
        return forwards if preserves_output else {}

    @contextmanager
    def apply_fusion(self) -> Iterator[None]:
        """Runs the fused convolutions for the duration of a `with` block."""
        with patch_forwards(self.fused_forwards):
            yield


@contextmanager
def patch_forwards(forwards: dict[nn.Module, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, forward in forwards.items():
            stack.enter_context(patch_forward(module, forward))
        yield


def find_fusable_pairs(graph: TracedGraph) -> Iterator[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Yields each convolution with the BatchNorm that is its only consumer, unless either is hooked or patched."""
    calls = graph.root.list_descendants()
    consumer_counts: Counter[int | None] = Counter(
        parent for node in graph.nodes for parent in set(node.parent_indices)
    )
    paired_modules: dict[nn.Module, set[nn.Module | None]] = {}
    producers = {call.output.node_index: call for call in calls if type(call.module) is nn.Conv2d}
    for call in calls:
        if type(call.module) is nn.BatchNorm2d:
            producer = producers.pop(call.input.node_index, None)
            is_only_consumer = producer is not None and consumer_counts[call.input.node_index] == 1
            paired_modules.setdefault(call.module, set()).add(
                producer.module if producer and is_only_consumer else None
            )
            if producer:
                paired_modules.setdefault(producer.module, set()).add(call.module if is_only_consumer else None)
    for producer in producers.values():
        paired_modules.setdefault(producer.module, set()).add(None)
    for norm, (convolution, *other_modules) in paired_modules.items():
        if (
            isinstance(norm, nn.BatchNorm2d)
            and isinstance(convolution, nn.Conv2d)
            and not other_modules
            and paired_modules[convolution] == {norm}
            and norm.running_var is not None
            and convolution.padding_mode == "zeros"
            and not isinstance(convolution.padding, str)
            and not any(map(has_hooks_or_patch, (convolution, norm)))
        ):
            yield convolution, norm


def has_hooks_or_patch(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def fuse_conv_batch_norm(convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> TunedConvolution:
    """Returns one convolution that computes `norm(convolution(x))` in evaluation mode."""
    assert norm.running_mean is not None and norm.running_var is not None
    with torch.no_grad():
        weight, bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
    return TunedConvolution(convolution, weight.detach(), bias.detach())
