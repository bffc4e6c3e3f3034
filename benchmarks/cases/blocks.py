"""Cases for `lesion` (layer ablation), with nnsight or a plain loop as the peer, and for `registers` and `diff`."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from case_registry import Peer, Workload, load_cached_model, register_case
from forward_passes import (
    record_block_calls,
    replay_blocks,
    run_forward,
    run_resnet_from_block,
    run_resnet_stem,
    sum_kl_divergences,
)
from inputs import load_image_batches, load_token_batches, tokenize_file, write_images, write_texts
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import cutaway

RESNET, GPT2, VIT = "timm/resnet50.a1_in1k", "openai-community/gpt2", "google/vit-base-patch16-224"
DINO, BERT = "facebook/dinov2-base", "distilbert/distilbert-base-uncased"


def build_lesion_workload(
    model_name: str,
    data_path: str,
    description: str,
    run_lower_bound: Callable[[], None],
    peer_name: str,
    run_peer: Callable[[], Tensor],
) -> Workload:
    """Builds a workload that ablates each layer. `run_peer` returns mean KL divergences, with the baseline first."""
    options = {"data": data_path, "experiments": ["delete"]}
    peer = Peer(peer_name, run_peer, lambda result: result.tables["deletions"].kl)
    return Workload("lesion", description, run_lower_bound, [model_name], options=options, peer=peer)


def build_transformer_lesion_workload(
    model_name: str,
    data_path: str,
    description: str,
    batches: Sequence[Tensor],
    compute_logits: Callable[[Tensor], Tensor],
    peer_batches: Sequence[tuple[Tensor, Tensor]],
) -> Workload:
    """Builds a workload with nnsight as the peer. Each of `peer_batches` is (inputs, mask of the scored outputs)."""
    from nnsight import NNsight

    model = load_cached_model(model_name)
    calls_by_batch = [record_block_calls(model, batch) for batch in batches]
    nnsight_model = NNsight(cutaway.load(model_name).module)
    forward_kwargs = {"use_cache": False} if model.text else {}
    ablated_layers = range(-1, model.depth)  # -1 is the baseline

    @torch.inference_mode()
    def run_lower_bound() -> None:
        """Runs the blocks after each ablated layer, and the unembedding or classifier head."""
        for block_calls in calls_by_batch:
            for layer in ablated_layers:
                compute_logits(replay_blocks(block_calls, max(layer, 0), skip_first=layer >= 0))

    def compute_ablated_logits(layer: int, inputs: Tensor) -> Tensor:
        block = nnsight_model.get(model.blocks[max(layer, 0)].path)
        with nnsight_model.trace(inputs, **forward_kwargs):
            if layer >= 0:
                block.skip(block.input)
            logits = nnsight_model.output.logits.save()
        return logits

    @torch.no_grad()
    def run_peer() -> Tensor:
        kl_sums = sum(
            sum_kl_divergences([compute_ablated_logits(layer, inputs)[mask] for layer in ablated_layers])
            for inputs, mask in peer_batches
        )
        return kl_sums.cpu() / sum(int(mask.sum()) for _, mask in peer_batches)

    return build_lesion_workload(model_name, data_path, description, run_lower_bound, "nnsight", run_peer)


@register_case("lesion_text")
def build_lesion_text_workload(scale: int) -> Workload:
    model, path = load_cached_model(GPT2), write_texts(4 * scale, 50)
    token_rows = sorted(tokenize_file(model, path), key=len)
    padded_batches = []
    for batch_rows in (token_rows[start : start + 4] for start in range(0, len(token_rows), 4)):
        input_ids = pad_sequence([*map(torch.tensor, batch_rows)], batch_first=True).to(model.device)
        mask = torch.arange(input_ids.shape[1]) < torch.tensor([len(row) - 1 for row in batch_rows])[:, None]
        padded_batches.append((input_ids, mask.to(model.device)))
    module = model.module
    return build_transformer_lesion_workload(
        GPT2,
        path,
        f"GPT-2, {4 * scale} texts",
        load_token_batches(model, path),
        lambda hidden_states: module.lm_head(module.transformer.ln_f(hidden_states)),
        padded_batches,
    )


@register_case("lesion_vit")
def build_lesion_vit_workload(scale: int) -> Workload:
    model, directory = load_cached_model(VIT), write_images(2 * scale)
    module, batches = model.module, load_image_batches(model, directory)
    return build_transformer_lesion_workload(
        VIT,
        directory,
        f"ViT-B, {2 * scale} photographs",
        batches,
        lambda hidden_states: module.classifier(module.vit.layernorm(hidden_states)[:, 0]),
        [(batch, torch.ones(len(batch), dtype=torch.bool)) for batch in batches],
    )


@register_case("lesion_resnet")
def build_lesion_resnet_workload(scale: int) -> Workload:
    model, directory = load_cached_model(RESNET), write_images(6 * scale)
    module, batches = model.module, load_image_batches(model, directory)
    blocks = [block.module for block in model.blocks]
    run_stem, run_from_block = partial(run_resnet_stem, model), partial(run_resnet_from_block, model)

    @torch.inference_mode()
    def run_lower_bound() -> None:
        for batch in batches:
            hidden_states = run_stem(batch.contiguous(memory_format=torch.channels_last))
            for layer, block in enumerate(blocks):
                run_from_block(hidden_states, layer, layer)
                hidden_states = block(hidden_states)
            module.forward_head(hidden_states)

    @torch.inference_mode()
    def run_peer() -> Tensor:
        kl_sums = sum(
            sum_kl_divergences([run_from_block(run_stem(batch), 0, layer) for layer in range(-1, len(blocks))])
            for batch in batches
        )
        return kl_sums.cpu() / sum(map(len, batches))

    description = f"ResNet-50, {6 * scale} photographs"
    return build_lesion_workload(RESNET, directory, description, run_lower_bound, "a plain loop", run_peer)


@register_case("registers_scan")
def build_registers_scan_workload(scale: int) -> Workload:
    model, directory = load_cached_model(DINO), write_images(10 * scale)
    run_lower_bound = partial(run_forward, model.module, load_image_batches(model, directory))
    options = {"data": directory, "cure": False, "probes": False}
    return Workload("registers", f"DINOv2-B, {10 * scale} photographs", run_lower_bound, [DINO], options=options)


@register_case("registers_whole")
def build_registers_whole_workload(scale: int) -> Workload:
    model, directory = load_cached_model(DINO), write_images(20 * scale)
    # Each image takes two passes: the baseline, and one with a test-time register.
    run_lower_bound = partial(run_forward, model.module, 2 * load_image_batches(model, directory))
    description = f"DINOv2-B, {20 * scale} photographs"
    return Workload("registers", description, run_lower_bound, [DINO], options={"data": directory})


@register_case("diff")
def build_diff_workload(scale: int) -> Workload:
    model_names, path = [BERT, f"{BERT}-finetuned-sst-2-english"], write_texts(80 * scale, 24)
    batches = load_token_batches(load_cached_model(BERT), path)

    def run_lower_bound() -> None:
        for name in model_names:
            run_forward(load_cached_model(name).module, batches)

    description = f"DistilBERT and a fine-tune, {80 * scale} texts"
    return Workload("diff", description, run_lower_bound, model_names, options={"data": path})
