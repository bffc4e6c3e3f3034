"""Forward passes in plain PyTorch, for lower bounds and baselines."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cutaway

BlockCalls = list[tuple[nn.Module, tuple[Any, ...], dict[str, Any]]]  # (block, args, kwargs), in call order


@torch.inference_mode()
def run_forward(module: nn.Module, batches: Sequence[Tensor]) -> None:
    for batch in batches:
        module(batch, **({} if batch.is_floating_point() else {"use_cache": False}))


def record_block_calls(model: cutaway.Model, batch: Tensor) -> BlockCalls:
    """Returns each block with the arguments that it receives in a forward pass on `batch`."""
    block_calls: BlockCalls = []
    hook_handles = [
        block.module.register_forward_pre_hook(lambda *call: block_calls.append(call), with_kwargs=True)
        for block in model.blocks
    ]
    run_forward(model.module, [batch])
    for handle in hook_handles:
        handle.remove()
    return block_calls


def replay_blocks(block_calls: BlockCalls, start_layer: int, skip_first: bool = False) -> Tensor:
    """Returns the last block's output, from the recorded input of `start_layer`. `skip_first` ablates that layer."""
    hidden_states = block_calls[start_layer][1][0]
    for block, args, kwargs in block_calls[start_layer + skip_first :]:
        hidden_states = block(hidden_states, *args[1:], **kwargs)
    return hidden_states


def sum_kl_divergences(variant_logits: list[Tensor]) -> Tensor:
    """Returns KL(baseline || variant) for each variant, summed over rows. The first variant is the baseline."""
    baseline_log_probabilities = variant_logits[0].log_softmax(-1)
    return torch.stack(
        [
            F.kl_div(logits.log_softmax(-1), baseline_log_probabilities, log_target=True, reduction="sum")
            for logits in variant_logits
        ]
    )


def run_resnet_stem(model: cutaway.Model, pixels: Tensor) -> Tensor:
    module = model.module
    return module.maxpool(module.act1(module.bn1(module.conv1(pixels))))


def run_resnet_from_block(model: cutaway.Model, hidden_states: Tensor, start_layer: int, ablated_layer: int) -> Tensor:
    """Returns a timm ResNet's logits, from the input of `start_layer`. `ablated_layer` runs only its shortcut."""
    for layer, block in list(enumerate(block.module for block in model.blocks))[start_layer:]:
        if layer != ablated_layer:
            hidden_states = block(hidden_states)
        elif block.downsample is not None:
            hidden_states = block.downsample(hidden_states).relu()
    return model.module.forward_head(hidden_states)
