"""Measures data loading without a model, at 1x and 10x the input size. Usage: python benchmarks/reading.py"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
import timm.data
import transformers
from inputs import write_images, write_texts

from cutaway.data.images import read_images
from cutaway.data.texts import read_texts


def write_table(row_count: int, suffix: str) -> str:
    """Writes labeled texts as CSV if `suffix` is ".csv", and otherwise as JSON Lines. Returns the path."""
    text_path = Path(write_texts(row_count, 30))
    frame, path = pd.DataFrame({"text": text_path.read_text().splitlines(), "label": 1}), text_path.with_suffix(suffix)
    frame.to_csv(path) if suffix == ".csv" else frame.to_json(path, orient="records", lines=True)
    return str(path)


def measure_loading(source: str, sample_count: int | None) -> tuple[float, float]:
    """Returns the seconds taken to load every batch of `source`, and the increase in peak memory in megabytes."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    transform = timm.data.create_transform(224)
    initial_peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    if Path(source).is_dir():
        dataset = read_images(source, transform)
    else:
        dataset = read_texts(source, tokenizer, count=sample_count, windows=True)
    for _ in dataset.iter_batches(dataset.make_batch_indices()):
        pass
    return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak) / 1024


CASES = {  # description: (function that writes the source at a scale, sample count)
    "5,000 lines of about 36 words": (lambda scale: write_texts(5000 * scale, 30), None),
    "100 of a text file's 50,000 lines": (lambda scale: write_texts(50_000 * scale, 30), 100),
    "the same as CSV": (lambda scale: write_table(50_000 * scale, ".csv"), 100),
    "the same as JSON Lines": (lambda scale: write_table(50_000 * scale, ".jsonl"), 100),
    "100 JPEGs of 500 x 375 pixels": (lambda scale: write_images(100 * scale), None),
}

if __name__ == "__main__":
    print("| data | seconds | MB | seconds at ten times the size | MB |\n|---|---|---|---|---|")
    for description, (write_source, sample_count) in CASES.items():
        cells = []
        for scale in (1, 10):
            source = write_source(scale)
            with ProcessPoolExecutor(1) as executor:
                seconds, megabytes = executor.submit(measure_loading, source, sample_count).result()
            cells.append(f"{seconds:.2f} | {megabytes:.0f}")
        print(f"| {description} | {' | '.join(cells)} |", flush=True)
