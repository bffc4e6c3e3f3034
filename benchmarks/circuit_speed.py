"""Times patching against TransformerLens with equal kernels, and EAP-IG against its passes, on a random GPT-2.

python benchmarks/circuit_speed.py               # the four sweeps, EAP-IG, and peak memory; run it on an idle machine
python benchmarks/circuit_speed.py head eap      # the cases whose names have these prefixes
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import transformers
from paired_passes import run_attribution_passes, score_edges, write_pairs
from random_models import VOCABULARY_SIZE, save_gpt2
from table import measure_subprocess, print_row, wrap_with_onednn
from transformer_lens_baseline import load_bridge, run_patching_sweep

import cutaway

COLUMNS = ("case", "input", "cutaway", "baseline", "baseline's figure", "ratio", "gap")
Timer = Callable[[Callable[[], Any]], tuple[float, Any]]
Comparison = tuple[str, float, str, float, tuple[Any, ...]]  # input, figure, baseline, its figure, values to compare


def compare_sweeps(component: str, directory: str, pair_count: int, measure: Timer) -> Iterator[Comparison]:
    model, bridge = cutaway.load(directory), load_bridge(directory)
    for first_difference in (10, 0):
        pairs = write_pairs(pair_count, first_difference)
        run_sweep = partial(cutaway.patch_activations, model, pairs.path, components=[component])
        run_sweep(layers=[11])  # warm-up
        seconds, result = measure(run_sweep)
        baseline_seconds, expected = measure(wrap_with_onednn(partial(run_patching_sweep, bridge, pairs, component)))
        description = f"GPT-2, {pair_count} pairs of 15 tokens that differ from token {first_difference}"
        yield description, seconds, "TransformerLens", baseline_seconds, (result.tables["effects"].effect, expected)


def compare_attribution(directory: str, pair_count: int, measure: Timer) -> Iterator[Comparison]:
    model = cutaway.load(directory)
    score_edges(model, write_pairs(1, 0))  # warm-up
    for first_difference in (10, 0):
        pairs = write_pairs(pair_count, first_difference)
        seconds, _ = measure(partial(score_edges, model, pairs))
        baseline_seconds, _ = measure(wrap_with_onednn(partial(run_attribution_passes, model, pairs)))
        description = f"GPT-2, {pair_count} pairs of 15 tokens that differ from token {first_difference}"
        yield description, seconds, "its forward and backward passes", baseline_seconds, ()


def compare_memory(pair_count: int) -> Iterator[Comparison]:
    """Compares the peak megabytes of new processes at `pair_count` pairs and at five times as many."""
    directory = save_gpt2(n_embd=96, n_layer=2, vocab_size=VOCABULARY_SIZE)
    for call in ("patch_activations({}, components=['head'])", "find_circuit({}, methods=['eap'], draws=2)"):
        peaks = [
            measure_subprocess("-c", "import cutaway; cutaway." + call.format(f"{directory!r}, {path!r}"))[1]
            for path in (write_pairs(count, 10).path for count in (5 * pair_count, pair_count))
        ]
        description = f"`{call.partition('(')[0]}`, GPT-2 of 2 narrow layers, {5 * pair_count} pairs; peak MB"
        yield description, peaks[0], f"{pair_count} pairs", peaks[1], ()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[""])
    parser.add_argument("--pairs", type=int, default=2, help="for the sweeps; EAP-IG takes 16 times as many")
    parser.add_argument("--cpu-time", action="store_true", help="measure this process's CPU time, not the wall clock")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    def measure_once(function: Callable[[], Any]) -> tuple[float, Any]:
        start, result = clock(), function()
        return clock() - start, result

    cases = {
        "residual sweep": partial(compare_sweeps, "residual", save_gpt2(), arguments.pairs, measure_once),
        "head sweep": partial(compare_sweeps, "head", save_gpt2(), arguments.pairs, measure_once),
        "eap-ig": partial(compare_attribution, save_gpt2(), 16 * arguments.pairs, measure_once),
        "memory": partial(compare_memory, 160),
    }
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    for name in (name for name in cases if name.startswith(tuple(arguments.cases))):
        for description, figure, baseline, baseline_figure, values in cases[name]():
            ratio = f"{baseline_figure / figure:.1f}x as fast" if values else f"{figure / baseline_figure:.2f}x"
            gap = f"{np.abs(np.subtract(*map(np.asarray, values))).max():.0e}" if values else ""
            print_row([name, description, f"{figure:,.1f}", baseline, f"{baseline_figure:,.1f}", ratio, gap])
