"""Times the GPU cases of docs/speed.md against their baselines, on full-size models with random weights.

python benchmarks/gpu.py                  # every case
python benchmarks/gpu.py heads lesion     # the cases whose names have these prefixes
python benchmarks/gpu.py --smoke          # tiny models and inputs, to check this script on a CPU
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
import transformers
from circuit_speed import compare_attribution, compare_sweeps
from forward_passes import run_forward, run_resnet_from_block, run_resnet_stem, sum_kl_divergences
from inputs import tokenize_file, write_images
from paired_passes import write_pairs
from random_models import LLAMA_SIZES, build_llama, build_tokenizer, save_gpt2, write_fixed_length_texts
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from transformer_lens_baseline import build_padded_batches, load_bridge, run_head_ablation_loop

import cutaway
from cutaway.backends.devices import resolve_device
from cutaway.backends.precision import disable_tf32

COLUMNS = ("case", "input", "cutaway, s", "baseline", "baseline, s", "speed-up", "gap")
DEVICE = resolve_device()
MAX_REPEATS, REPEAT_TIMEOUT = 3, 8  # no further repeat starts after this many seconds
BATCH_SIZES = (32, 64, 128, 256)
MEMORY_LIMIT_BYTES = 40 * 10**9
Row = list[str]


def measure_seconds(function: Callable[[], Any]) -> tuple[float, Any]:
    """Returns the minimum duration of up to `MAX_REPEATS` calls of `function`, and the last result."""
    durations: list[float] = []
    while len(durations) < MAX_REPEATS and sum(durations) < REPEAT_TIMEOUT:
        start = time.perf_counter()
        result = function()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    return min(durations), result


def format_row(description: str, seconds: float, baseline: str, baseline_seconds: float, *values: Any) -> Row:
    """Formats one table row. `values` is empty, or holds cutaway's values and the baseline's, to be compared."""
    max_difference = f"{np.abs(np.asarray(values[0]) - np.asarray(values[1])).max():.0e}" if values else ""
    speedup = baseline_seconds / seconds
    return [description, f"{seconds:.2f}", baseline, f"{baseline_seconds:.2f}", f"{speedup:.2f}x", max_difference]


def time_knockout(smoke: bool) -> Iterator[Row]:
    model_directory = save_gpt2(n_embd=24, vocab_size=1000) if smoke else save_gpt2()
    model, heads = cutaway.load(model_directory), [(layer, head) for layer in range(12) for head in range(12)]
    for text_count, token_count in [(2, 4)] if smoke else [(16, 15), (128, 128)]:
        path = write_fixed_length_texts(text_count, token_count)
        batches = build_padded_batches(tokenize_file(model, path), text_count, DEVICE)
        run_baseline = partial(run_head_ablation_loop, load_bridge(model_directory), batches)
        cutaway.knockout(model, path, heads=["11.*"]), run_baseline(heads[:2])  # warm-up
        seconds, result = measure_seconds(partial(cutaway.knockout, model, path))
        baseline_seconds, losses = measure_seconds(partial(run_baseline, heads))
        description = f"GPT-2, 144 heads, {text_count} texts of {token_count} tokens"
        yield format_row(
            description, seconds, "TransformerLens", baseline_seconds, result.tables["knockouts"].loss, losses
        )
    load_bridge.cache_clear()


def time_circuits(smoke: bool) -> Iterator[Row]:
    """Times the sweeps of `patch_activations`, EAP-IG, and the peak memory of both at two numbers of pairs."""
    directory = save_gpt2(n_embd=24, vocab_size=1000) if smoke else save_gpt2()
    with disable_tf32():
        comparisons = {
            "residual sweep": compare_sweeps("residual", directory, 2 if smoke else 16, measure_seconds),
            "head sweep": compare_sweeps("head", directory, 2 if smoke else 16, measure_seconds),
            "EAP-IG": compare_attribution(directory, 2 if smoke else 256, measure_seconds),
        }
        for name, rows in comparisons.items():
            for description, seconds, baseline, baseline_seconds, values in rows:
                yield format_row(f"{name}, {description}", seconds, baseline, baseline_seconds, *values)
    load_bridge.cache_clear()
    model, calls = cutaway.load(directory), {"patch_activations": {"layers": [10]}, "find_circuit": {"draws": 2}}
    for (name, options), pair_count in product(calls.items(), [2] if smoke else [2200, 4400]):
        run_analysis = partial(getattr(cutaway, name), model, write_pairs(pair_count, 10).path, **options)
        yield measure_peak_memory(f"`{name}`, GPT-2, {pair_count:,} pairs of 15 tokens", run_analysis)


def measure_peak_memory(description: str, function: Callable[[], Any]) -> Row:
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds, _ = measure_seconds(function)
    return [description, f"{seconds:.2f}", f"peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB", "", "", ""]


@torch.inference_mode()
def run_llama_loop(module: Any, input_ids: Tensor, compute_kl: bool) -> Tensor:
    """Ablates each layer with one full forward pass.

    Returns:
        A (2, 1 + depth) tensor of mean losses and mean KL divergences. Column 0 is the unablated model. The
        divergences are zero unless `compute_kl` is true.
    """
    blocks = module.model.layers
    metric_sums = torch.zeros(2, len(blocks) + 1, device=DEVICE)
    for batch in input_ids.split(16):
        for column, ablated_layer in enumerate(range(-1, len(blocks))):
            module.model.layers = nn.ModuleList(block for layer, block in enumerate(blocks) if layer != ablated_layer)
            log_probabilities = module(batch, use_cache=False).logits[:, :-1].log_softmax(-1, dtype=torch.float32)
            metric_sums[0, column] -= log_probabilities.gather(-1, batch[:, 1:, None]).sum()
            if ablated_layer < 0:
                unablated_log_probabilities = log_probabilities
            elif compute_kl:
                metric_sums[1, column] += F.kl_div(
                    log_probabilities, unablated_log_probabilities, log_target=True, reduction="sum"
                )
    module.model.layers = blocks
    return metric_sums.cpu() / input_ids[:, 1:].numel()


def get_llama_sizes(name: str, smoke: bool) -> dict[str, Any]:
    return LLAMA_SIZES[name] | ({"hidden_size": 64, "intermediate_size": 64, "vocab_size": 1000} if smoke else {})


def time_lesion_llama(smoke: bool) -> Iterator[Row]:
    text_count, token_count = (2, 8) if smoke else (64, 512)
    model = cutaway.load(build_llama(DEVICE, **get_llama_sizes("1B", smoke)), tokenizer=build_tokenizer())
    path = write_fixed_length_texts(text_count, token_count)
    description = f"Llama 1B, bfloat16, {text_count} texts of {token_count} tokens"
    seconds, result = measure_seconds(partial(cutaway.lesion, model, path, experiments=["delete"]))
    input_ids = torch.tensor(tokenize_file(model, path), device=DEVICE)
    for metric_names, baseline in ((["loss", "kl"], "plain loop, loss and KL"), (["loss"], "plain loop, loss alone")):
        baseline_seconds, expected = measure_seconds(
            partial(run_llama_loop, model.module, input_ids, "kl" in metric_names)
        )
        actual = result.tables["deletions"][metric_names].T
        yield format_row(description, seconds, baseline, baseline_seconds, actual, expected[: len(metric_names)])


@torch.inference_mode()
def run_resnet_loop(model: cutaway.Model, directory: str, allow_tf32: bool) -> Tensor:
    """Returns the mean KL divergence of each layer ablation. Each image is decoded once, by 8 worker processes."""
    images = ImageFolder(directory, model.vision.transform)
    kl_sums = torch.zeros(model.depth + 1, device=DEVICE)
    with nullcontext() if allow_tf32 else disable_tf32():
        for pixels, _ in DataLoader(images, 125, num_workers=8, pin_memory=DEVICE.type == "cuda"):
            pixels = pixels.to(DEVICE, non_blocking=True)
            kl_sums += sum_kl_divergences(
                [
                    run_resnet_from_block(model, run_resnet_stem(model, pixels), 0, ablated_layer)
                    for ablated_layer in range(-1, model.depth)
                ]
            )
    return kl_sums.cpu() / len(images)


def time_lesion_resnet(smoke: bool) -> Iterator[Row]:
    directory = write_images(image_count := 4 if smoke else 1000)
    torch.manual_seed(0)
    module = timm.create_model("resnet50.a1_in1k", zero_init_last=False).to(DEVICE)
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 224, 224, device=DEVICE)], module)  # keeps activations finite
    model = cutaway.load(module.eval(), image_size=32 if smoke else None)
    seconds, result = measure_seconds(partial(cutaway.lesion, model, directory, experiments=["delete"]))
    for allow_tf32, baseline in ((False, "plain loop, float32"), (True, "plain loop, cuDNN's default TF32")):
        baseline_seconds, expected = measure_seconds(partial(run_resnet_loop, model, directory, allow_tf32))
        description = f"ResNet-50, {image_count:,} JPEG files"
        yield format_row(description, seconds, baseline, baseline_seconds, result.tables["deletions"].kl, expected)


def compare_with_forward(description: str, run_analysis: Callable[[], Any], module: nn.Module, inputs: Tensor) -> Row:
    """Times `run_analysis` against a plain float32 forward pass on `inputs`, which are already on the device."""
    with disable_tf32():
        durations = {size: measure_seconds(partial(run_forward, module, inputs.split(size)))[0] for size in BATCH_SIZES}
    best_batch_size = min(durations, key=durations.__getitem__)
    return format_row(
        description,
        measure_seconds(run_analysis)[0],
        f"forward pass, batch size {best_batch_size}",
        durations[best_batch_size],
    )


def time_heads(smoke: bool) -> Iterator[Row]:
    module = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2 if smoke else 12)).eval().to(DEVICE)
    model = cutaway.load(module, tokenizer=build_tokenizer("[CLS] $A [SEP]"))
    for text_count, token_count in [(2, 8)] if smoke else [(2048, 128), (512, 512)]:
        path = write_fixed_length_texts(text_count, token_count - 2)
        description = f"BERT, {text_count:,} texts of {token_count} tokens"
        input_ids = torch.tensor(tokenize_file(model, path), device=DEVICE)
        yield compare_with_forward(description, partial(cutaway.heads, model, path), module, input_ids)


def time_registers(smoke: bool) -> Iterator[Row]:
    config = transformers.ViTConfig(num_hidden_layers=1 if smoke else 12, num_labels=1000)
    model = cutaway.load(transformers.ViTForImageClassification(config).eval().to(DEVICE))
    directory = write_images(image_count := 4 if smoke else 2000)
    pixels = torch.randn(image_count, 3, 224, 224)
    for data_description, data in (("JPEG files", directory), ("tensors on the host", pixels)):
        run_scan = partial(cutaway.registers, model, data, cure=False, probes=False)
        yield compare_with_forward(
            f"ViT-B, {image_count:,} {data_description}", run_scan, model.module, pixels.to(DEVICE)
        )


def time_memory(smoke: bool) -> Iterator[Row]:
    """Measures time and peak memory with the allocator capped at `MEMORY_LIMIT_BYTES`, to emulate a smaller GPU."""
    text_count, token_count = (2, 8) if smoke else (8, 2048)
    if not smoke:
        torch.cuda.set_per_process_memory_fraction(min(MEMORY_LIMIT_BYTES / torch.cuda.mem_get_info()[1], 1.0))
    model = cutaway.load(build_llama(DEVICE, **get_llama_sizes("8B", smoke)), tokenizer=build_tokenizer())
    options_by_analysis = {
        "heads": {},
        "knockout": {"heads": ["0.0", "15.0", "31.*"]},
        "lesion": {"experiments": ["delete"]},
    }
    for name, options in options_by_analysis.items():
        path = write_fixed_length_texts(text_count, token_count)
        run_analysis = partial(getattr(cutaway, name), model, path, max_length=token_count, **options)
        description = f"`{name}`, Llama 8B, bfloat16, {text_count} texts of {token_count:,} tokens"
        yield measure_peak_memory(description, run_analysis)


CASES = {
    function.__name__.removeprefix("time_"): function
    for function in (
        time_knockout,
        time_circuits,
        time_lesion_llama,
        time_lesion_resnet,
        time_heads,
        time_registers,
        time_memory,
    )
}


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[""])
    parser.add_argument("--smoke", action="store_true")
    arguments = parser.parse_args()
    if DEVICE.type != "cuda" and not arguments.smoke:
        parser.error("CUDA is not available. Pass --smoke to check the script on a CPU.")
    transformers.logging.disable_progress_bar()
    device_name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print(f"{device_name}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    for name in (name for name in CASES if name.startswith(tuple(arguments.cases))):
        for row in CASES[name](arguments.smoke):
            print_row([name, *row])
        gc.collect()
        torch.cuda.empty_cache()
