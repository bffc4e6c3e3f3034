"""Cases for `heads` and `knockout` (head ablation), with TransformerLens as the peer."""

from functools import partial
from pathlib import Path

import torch
from case_registry import Peer, Workload, load_cached_model, register_case
from forward_passes import record_block_calls, replay_blocks, run_forward
from inputs import load_image_batches, load_token_batches, tokenize_file, write_images, write_texts
from random_models import VOCABULARY_SIZE, save_gpt2, write_fixed_length_texts
from transformer_lens_baseline import build_padded_batches, load_bridge, run_head_ablation_loop

BERT, GPT2, VIT = "google-bert/bert-base-uncased", "distilbert/distilgpt2", "google/vit-base-patch16-224"
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build_heads_text_workload(model_name: str, path: str, description: str) -> Workload:
    model, texts = load_cached_model(model_name), sorted(Path(path).read_text().splitlines(), key=len)
    batches, bridge = load_token_batches(model, path), load_bridge(model_name)
    batch_size = max(1024 // max(input_ids.shape[1] for input_ids in batches), 1)

    @torch.no_grad()
    def cache_patterns() -> None:
        """Caches attention patterns without scoring them. Length-sorted batches are fastest for TransformerLens."""
        for start in range(0, len(texts), batch_size):
            batch_texts = texts[start : start + batch_size]
            batch = bridge.tokenizer(batch_texts, padding=True, return_tensors="pt").to(model.device)
            bridge.run_with_cache(
                batch.input_ids,
                attention_mask=batch.attention_mask,
                names_filter=lambda hook_name: hook_name.endswith("hook_pattern"),
                stop_at_layer=model.depth,
            )

    run_lower_bound = partial(run_forward, model.module.base_model, batches)
    peer = Peer("`run_with_cache`", cache_patterns)
    return Workload("heads", description, run_lower_bound, [model_name], options={"data": path}, peer=peer)


@register_case("heads_short")
def build_heads_short_workload(scale: int) -> Workload:
    return build_heads_text_workload(BERT, write_texts(80 * scale, 24), f"BERT, {80 * scale} texts of mixed lengths")


@register_case("heads_long")
def build_heads_long_workload(scale: int) -> Workload:
    path = write_texts(2 * scale, 800, vary_lengths=False)
    return build_heads_text_workload(LLAMA, path, f"SmolLM2, {2 * scale} texts of 900 tokens")


@register_case("heads_images")
def build_heads_images_workload(scale: int) -> Workload:
    model, directory = load_cached_model(VIT), write_images(12 * scale)
    run_lower_bound = partial(run_forward, model.module, load_image_batches(model, directory))
    return Workload("heads", f"ViT-B, {12 * scale} photographs", run_lower_bound, [VIT], options={"data": directory})


def build_head_ablation_workload(model_name: str, path: str, description: str) -> Workload:
    model = load_cached_model(model_name)
    module, batches = model.module, load_token_batches(model, path)
    calls_by_batch = [record_block_calls(model, input_ids) for input_ids in batches]
    heads = [(layer, head) for layer, block in enumerate(model.blocks) for head in range(block.head_count)]

    @torch.inference_mode()
    def run_lower_bound() -> None:
        """Runs the baseline, and for each head its block, the later blocks and the unembedding."""
        for block_calls in calls_by_batch:
            for layer, _ in [(0, None), *heads]:
                module.lm_head(module.transformer.ln_f(replay_blocks(block_calls, layer)))

    token_rows = sorted(tokenize_file(model, path), key=len)
    batch_size = max(7, 256 // len(token_rows[-1]))
    padded_batches = build_padded_batches(token_rows, batch_size, model.device)
    run_peer = partial(run_head_ablation_loop, load_bridge(model_name), padded_batches, heads)
    peer = Peer("`run_with_hooks`", run_peer, lambda result: result.tables["knockouts"].loss)
    return Workload("knockout", description, run_lower_bound, [model_name], options={"data": path}, peer=peer)


@register_case("knockout")
def build_knockout_workload(scale: int) -> Workload:
    return build_head_ablation_workload(GPT2, write_texts(2 * scale, 20), f"DistilGPT2, 72 heads, {2 * scale} texts")


@register_case("knockout_narrow")
def build_knockout_narrow_workload(scale: int) -> Workload:
    """Builds a workload that is dominated by call overhead, as short prompts on a GPU are."""
    description = f"GPT-2 of width 24, 144 heads, {2 * scale} texts of 8 tokens"
    model_directory = save_gpt2(n_embd=24, vocab_size=VOCABULARY_SIZE)
    return build_head_ablation_workload(model_directory, write_fixed_length_texts(2 * scale, 8), description)
