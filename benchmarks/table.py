"""Times each analysis, as a function and as a command, at 1x and 10x input size, against a lower bound and a peer.

python benchmarks/table.py                  # all CPU cases of docs/speed.md; run it on an idle machine
python benchmarks/table.py heads lesion     # the cases whose names have these prefixes
"""

import argparse
import importlib
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from case_registry import CASES, Workload, load_cached_model
from inputs import TEMPORARY_DIRECTORY

import cutaway
from cutaway.backends.kernels import enable_onednn_linear, is_onednn_faster
from cutaway.registry import ANALYSES

for case_path in sorted(Path(__file__).with_name("cases").glob("*.py")):
    importlib.import_module(f"cases.{case_path.stem}")

# docs/speed.md defines the columns. "floor" is the lower bound, and "gap" is the maximum absolute difference.
COLUMNS = ("case", "input", "floor, s", "function", "command, s", "command", "peak MB", "peer", "peer's time", "gap")
MAX_REPEATS = 3
REPEAT_TIMEOUT = 20  # no further repeat starts after this many seconds


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Returns the duration of `function()` in seconds, and its result."""
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def time_interleaved_calls(first: Callable[[], Any], second: Callable[[], Any]) -> tuple[float, float, Any]:
    """Returns the minimum durations of `first` and `second`, and the result of `first`.

    The calls alternate, so that a temporary slowdown of the machine affects both.
    """
    durations: list[tuple[float, float]] = []
    while len(durations) < MAX_REPEATS and sum(map(sum, durations)) < REPEAT_TIMEOUT:
        first_seconds, result = time_call(first)
        durations.append((first_seconds, time_call(second)[0]))
    return *np.min(durations, 0), result


def wrap_with_onednn(function: Callable[[], Any]) -> Callable[[], Any]:
    """Returns a wrapper that calls `function` with cutaway's oneDNN linear kernels enabled."""

    def call_with_onednn() -> Any:
        with enable_onednn_linear():
            return function()

    return call_with_onednn


def measure_subprocess(*python_arguments: str) -> tuple[float, float]:
    """Returns the duration in seconds and the peak memory in megabytes of a new Python process.

    A minimal launcher process starts it, because a direct child would inherit this process's peak memory.
    """
    launcher_code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher_code, sys.executable, *python_arguments]
    seconds, peak_kilobytes = time_call(lambda: subprocess.check_output(command))
    return seconds, int(peak_kilobytes) / 1024


@cache
def measure_startup_seconds(*model_names: str) -> float:
    """Returns the duration of a script that only imports the models' libraries and loads the models."""
    lines = ["import torch"]
    for name in model_names:
        if name.startswith("timm/"):
            lines += [f"import timm; timm.create_model('hf-hub:{name}', pretrained=True)"]
        else:
            preprocessor_class = "AutoTokenizer" if load_cached_model(name).text else "AutoImageProcessor"
            lines += [
                f"import transformers; transformers.{class_name}.from_pretrained({name!r})"
                for class_name in ("AutoModel", preprocessor_class)
            ]
    return measure_subprocess("-c", "\n".join(lines))[0]


def build_cli_arguments(workload: Workload) -> list[str]:
    output_directory = TEMPORARY_DIRECTORY / f"run-{time.time_ns()}"
    arguments = [workload.analysis, *workload.model_names, *workload.arguments, "--out", str(output_directory)]
    for name, value in workload.options.items():
        flag = name.replace("_", "-")
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        arguments += [f"--{'' if value else 'no-'}{flag}"] if isinstance(value, bool) else [f"--{flag}", text]
    return arguments


def measure_case(name: str, scale: int, skipped_measurements: list[str]) -> list[str]:
    """Runs the case `name` at `scale`, and returns one cell for each of `COLUMNS`."""
    workload = CASES[name](scale)
    models = map(load_cached_model, workload.model_names)
    run_analysis = partial(getattr(cutaway, workload.analysis), *models, *workload.arguments, **workload.options)
    cutaway_seconds, lower_bound_seconds, result = time_interleaved_calls(
        run_analysis, wrap_with_onednn(workload.run_lower_bound)
    )
    function_ratio = cutaway_seconds / lower_bound_seconds
    cells = [name, workload.description, f"{lower_bound_seconds:.1f}", f"{function_ratio:.2f}x", *[""] * 6]
    if "command" not in skipped_measurements:
        command_seconds, peak_megabytes = measure_subprocess("-m", "cutaway", *build_cli_arguments(workload))
        command_ratio = command_seconds / (measure_startup_seconds(*workload.model_names) + lower_bound_seconds)
        cells[4:7] = f"{command_seconds:.1f}", f"{command_ratio:.2f}x", f"{peak_megabytes:,.0f}"
    if (peer := workload.peer) and "peer" not in skipped_measurements:
        peer_seconds, peer_values = time_call(peer.run)
        cells[7:9] = peer.name, f"{peer_seconds / cutaway_seconds:.1f}x"
        if is_onednn_faster():
            cells[8] += f" ({time_call(wrap_with_onednn(peer.run))[0] / cutaway_seconds:.1f}x)"
        if peer.extract_values:
            cells[9] = f"{np.abs(np.asarray(peer.extract_values(result)) - np.asarray(peer_values)).max():.0e}"
    return cells


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def run_case(name: str, scales: list[int], skipped_measurements: list[str]) -> None:
    for scale in scales:
        print_row(measure_case(name, scale, skipped_measurements))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[""])
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--skip", nargs="+", choices=["command", "peer"], default=[])
    arguments = parser.parse_args()
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    case_names = sorted(CASES, key=lambda name: [*map(name.startswith, ANALYSES)].index(True))
    for name in (name for name in case_names if name.startswith(tuple(arguments.cases))):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            executor.submit(run_case, name, arguments.scales, arguments.skip).result()
