"""Cases for `transplant`, `stream` and `features`. No other tool implements these analyses, so they have no peer."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from case_registry import Workload, load_cached_model, register_case
from forward_passes import BlockCalls, record_block_calls, replay_blocks, run_forward
from inputs import load_image_batches, load_token_batches, write_images, write_texts
from torch import Tensor

import cutaway
from cutaway.analyses.transplant.splits import DataSplits
from cutaway.data.texts import TextDataset
from cutaway.interventions.head_specs import build_head_specs, select_source_heads
from cutaway.runtime.config import DataConfig

BERT, GPT2, RESNET = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2", "timm/resnet50.a1_in1k"
BlockGraphs = list[tuple[Tensor, Tensor]]  # each block's (output, input), connected by an autograd graph


@register_case("transplant")
def build_transplant_workload(scale: int) -> Workload:
    model, path = load_cached_model(BERT), write_texts(20 * scale, 24)
    splits = DataSplits(path, model, model, DataConfig(), has_codes=True)
    selection_texts = splits.load_selection_data()
    head_specs = select_source_heads(build_head_specs((2, 1)), cutaway.heads(model, selection_texts).tables)
    last_source_layer = max(spec.source[0] for spec in head_specs)

    def record_dataset_calls(*datasets: TextDataset) -> list[BlockCalls]:
        return [
            record_block_calls(model, batch.inputs["input_ids"].to(model.device))
            for dataset in datasets
            for batch in dataset.iter_batches(dataset.make_batch_indices())
        ]

    selection_calls = record_dataset_calls(selection_texts)
    evaluation_calls = record_dataset_calls(*splits.load_evaluation_data(model).values())

    @torch.inference_mode()
    def run_lower_bound() -> None:
        # Full passes: head selection in the donor, and evaluation before and after the transfer.
        for block_calls in selection_calls + 2 * evaluation_calls:
            replay_blocks(block_calls, 0)
        # The donor's other passes stop at its last source head.
        for block_calls in selection_calls + evaluation_calls:
            replay_blocks(block_calls[: last_source_layer + 1], 0)

    description = f"DistilBERT, LEGO and {20 * scale} texts"
    return Workload("transplant", description, run_lower_bound, [BERT], options={"data": path})


def build_gradient_lower_bound(
    model_name: str, batches: Sequence[Tensor], run_backward: Callable[[BlockGraphs], object]
) -> Callable[[], None]:
    """Returns a function that, for each batch, runs each block with autograd and then calls `run_backward`."""
    model = cutaway.load(model_name)
    model.module.requires_grad_(False).to(memory_format=torch.channels_last)
    calls_by_batch = [record_block_calls(model, batch) for batch in batches]

    def run_lower_bound() -> None:
        for block_calls in calls_by_batch:
            block_inputs = [args[0].clone().requires_grad_() for _, args, _ in block_calls]
            run_backward(
                [
                    (block(block_input, *args[1:], **kwargs), block_input)
                    for (block, args, kwargs), block_input in zip(block_calls, block_inputs, strict=True)
                ]
            )

    return run_lower_bound


def backpropagate_paths(block_graphs: BlockGraphs) -> None:
    """Backpropagates through all blocks, and then for each path through its added branch and its earlier branches."""
    layers = list(range(len(block_graphs)))
    for order in (np.random.default_rng([0, draw]).permutation(len(block_graphs)) for draw in range(5)):
        for index, added_layer in enumerate(order):
            layers += [layer for layer in order[: index + 1] if layer <= added_layer]
    for layer in layers:
        output, block_input = block_graphs[layer]
        torch.autograd.grad(output, block_input, output, retain_graph=True)


@register_case("stream")
def build_stream_workload(scale: int) -> Workload:
    directory = write_images(2 * scale)
    batches = load_image_batches(load_cached_model(RESNET), directory)
    run_lower_bound = build_gradient_lower_bound(RESNET, batches, backpropagate_paths)
    description = f"ResNet-50, {2 * scale} photographs"
    return Workload("stream", description, run_lower_bound, [RESNET], options={"data": directory})


@register_case("features_text")
def build_features_text_workload(scale: int) -> Workload:
    model, path = load_cached_model(GPT2), write_texts(40 * scale, 40)
    run_lower_bound = partial(run_forward, model.module.base_model, load_token_batches(model, path))
    return Workload("features", f"DistilGPT-2, {40 * scale} texts", run_lower_bound, [GPT2], options={"data": path})


@register_case("features_resnet")
def build_features_resnet_workload(scale: int) -> Workload:
    model, directory = load_cached_model(RESNET), write_images(12 * scale)
    batches = [batch.contiguous(memory_format=torch.channels_last) for batch in load_image_batches(model, directory)]
    # The receptive fields of six layers, from the stem to the last block, take nine gradients each. That costs as
    # much as 27 images at full depth.
    compute_receptive_field_gradients = build_gradient_lower_bound(
        RESNET,
        torch.cat(batches[:3])[:9].split(3) * 3,
        lambda block_graphs: [torch.autograd.grad(output, block_input, output) for output, block_input in block_graphs],
    )

    def run_lower_bound() -> None:
        run_forward(model.module, batches)
        compute_receptive_field_gradients()

    description = f"ResNet-50, {12 * scale} photographs"
    return Workload("features", description, run_lower_bound, [RESNET], options={"data": directory})
